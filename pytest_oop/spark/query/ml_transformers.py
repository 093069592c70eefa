"""Records the call of an MLlib transformer as an opaque step that can be applied again."""

from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from oop_engine.monkeypatch import PatchStack
from pytest_oop.spark.internals import Method
from pytest_oop.spark.query.steps import STEP_KEY, MethodCall, create_opaque_step, get_step

if TYPE_CHECKING:
    from pyspark.ml import Transformer
    from pyspark.ml._typing import ParamMap
    from pyspark.sql import DataFrame

_INPUT_PARAMETERS = ("inputCol", "inputCols", "featuresCol")


class TransformerCall(NamedTuple):
    """The argument of `DataFrame.transform` that does what the user's call did."""

    transformer: Transformer
    params: ParamMap | None

    def __call__(self, dataset: DataFrame) -> DataFrame:
        return self.transformer.transform(dataset, self.params)

    def list_input_columns(self) -> list[str]:
        names: list[str] = []
        for param, value in self.transformer.extractParamMap(self.params).items():
            if param.name in _INPUT_PARAMETERS:
                names += [value] if isinstance(value, str) else value
        return names


def install_transformer_recorder(patches: PatchStack, transformer_class: type) -> None:
    patches.wrap_methods(transformer_class, "transform", _record_transform)


def _record_transform(
    original: Method, transformer: Transformer, dataset: DataFrame, params: ParamMap | None = None
) -> object:
    result: DataFrame = original(transformer, dataset, params)
    with suppress(Exception):  # A mock may lack a plan.
        # A pipeline, or a transformer that is written in Python, made calls that were recorded.
        if STEP_KEY.get(result) is None:
            label, reason = f"{type(transformer).__name__}.transform()", "MLlib builds its plan"
            step = create_opaque_step(result, label, reason, (get_step(dataset),))
            step.calls = (MethodCall("transform", (TransformerCall(transformer, params),)),)
            STEP_KEY.set(result, step)
    return result
