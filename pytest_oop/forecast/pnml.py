"""Exports a model as a place/transition net in PNML (ISO/IEC 15909-2).

Such a net has no notion of time, so each timed transition carries its mean delay in a
`toolspecific` element, which other tools ignore.
"""

from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

from oop_engine.text_format import escape_text
from pytest_oop.forecast.cost_model import CostModel
from pytest_oop.forecast.profile_file import open_output_file
from pytest_oop.forecast.scenario import Scenario

_GRAMMAR_URL = "http://www.pnml.org/version-2009/grammar"


def export_pnml(path: Path, model: CostModel, scenario: Scenario) -> None:
    net, scale = _PetriNet(), scenario.scale
    net.add_place("cores", "idle cores", scenario.workers)
    net.add_place("start", "runs to start", 0 if scenario.arrival_rate else 1)
    net.add_place("end", "runs that have ended")
    if scenario.arrival_rate:
        net.add_transition("arrive", "a run arrives", {}, {"start": 1}, 1 / scenario.arrival_rate)
    if scenario.mttf:
        net.add_place("down", "failed cores")
        net.add_transition("fail", "an idle core fails", {"cores": 1}, {"down": 1}, scenario.mttf)
        net.add_transition("repair", "a core is repaired", {"down": 1}, {"cores": 1}, scenario.mttr)

    # Each edge of the stage graph is a place, so that one stage can enable several.
    stage_ids = [f"s{index}" for index in range(len(model.stages))]
    dependencies = {
        node_id: [stage_ids[dependency] for dependency in stage_model.dependencies] or ["begin"]
        for node_id, stage_model in zip(stage_ids, model.stages, strict=True)
    } | {"finish": [stage_ids[index] for index in model.final_stage_indices]}
    inputs: dict[str, dict[str, int]] = {node_id: {} for node_id in dependencies}
    outputs: dict[str, dict[str, int]] = {node_id: {} for node_id in ("begin", *stage_ids)}
    for node_id, sources in dependencies.items():
        for source in sources:
            edge = net.add_place(f"{source}_to_{node_id}", f"{node_id} is free of {source}")
            inputs[node_id][edge] = outputs[source][edge] = 1
    net.add_transition("begin", "a run begins", {"start": 1}, outputs["begin"])
    final_delay = model.final_delay.predict_seconds(scale)
    net.add_transition("finish", "a run ends", inputs["finish"], {"end": 1}, final_delay)

    task_seconds = model.predict_task_seconds(scale, scenario.partitions)
    for node_id, stage_model, seconds in zip(stage_ids, model.stages, task_seconds, strict=True):
        name, task_count = stage_model.name, len(seconds)
        queued, running, done = (
            net.add_place(f"{node_id}_{state}", f"{name}: {state}")
            for state in ("queued", "running", "done")
        )
        driver_delay = stage_model.driver_delay.predict_seconds(scale)
        for action, input_arcs, output_arcs, delay in (
            ("submit", inputs[node_id], {queued: task_count}, driver_delay),
            ("launch", {queued: 1, "cores": 1}, {running: 1}, None),
            ("work", {running: 1}, {done: 1, "cores": 1}, float(seconds.mean())),
            ("gather", {done: task_count}, outputs[node_id], None),
        ):
            net.add_transition(
                f"{node_id}_{action}", f"{name}: {action}", input_arcs, output_arcs, delay
            )
        if scenario.mttf:
            failure_arcs = {queued: 1, "down": 1}
            net.add_transition(
                f"{node_id}_lose", f"{name}: lose", {running: 1}, failure_arcs, scenario.mttf
            )
    indent(net.root)
    with open_output_file(path) as file:
        ElementTree(net.root).write(file, encoding="utf-8", xml_declaration=True)


class _PetriNet:
    """Builds the XML tree of a net. Arcs are given as weights by place id."""

    def __init__(self) -> None:
        self.root = Element("pnml", xmlns=f"{_GRAMMAR_URL}/pnml")
        net = SubElement(self.root, "net", id="pipeline", type=f"{_GRAMMAR_URL}/ptnet")
        self._page = SubElement(net, "page", id="page")

    def add_place(self, place_id: str, name: str, token_count: int = 0) -> str:
        place = SubElement(self._page, "place", id=place_id)
        _add_label(place, "name", name)
        _add_label(place, "initialMarking", str(token_count))
        return place_id

    def add_transition(
        self,
        transition_id: str,
        name: str,
        input_arcs: dict[str, int],
        output_arcs: dict[str, int],
        mean_seconds: float | None = None,
    ) -> None:
        transition = SubElement(self._page, "transition", id=transition_id)
        _add_label(transition, "name", name)
        if mean_seconds:
            timing = SubElement(transition, "toolspecific", tool="pytest-oop", version="1")
            SubElement(timing, "meanSeconds").text = f"{mean_seconds:.6g}"
        arcs = [(place, transition_id, weight) for place, weight in input_arcs.items()]
        arcs += [(transition_id, place, weight) for place, weight in output_arcs.items()]
        for source, target, weight in arcs:
            arc = SubElement(self._page, "arc", id=f"{source}-{target}")
            arc.attrib |= {"source": source, "target": target}
            _add_label(arc, "inscription", str(weight))


def _add_label(parent: Element, tag: str, text: str) -> None:
    SubElement(SubElement(parent, tag), "text").text = escape_text(text)
