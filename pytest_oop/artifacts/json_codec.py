"""Converts named tuples to and from JSON, under keys that are independent of the field names."""

from collections.abc import Callable, Mapping
from types import NoneType, UnionType
from typing import NamedTuple, TypeAliasType, cast, get_args, get_origin, get_type_hints

type _BytesLoader = Callable[[str], bytes]
type _Decoder = Callable[[object, _BytesLoader], object]
_SCALAR_TYPES = frozenset({str, int, float, bool, NoneType})


class JsonCodec:
    """`fields_by_key` maps each type's stored JSON keys to its fields. No other field is stored."""

    def __init__(self, fields_by_key: Mapping[type[NamedTuple], Mapping[str, str]]) -> None:
        for record_type, fields in fields_by_key.items():
            if sorted(fields.values()) != sorted(record_type._fields):
                raise TypeError(f"each field of {record_type.__name__} must have one stored key")
        self._fields_by_key = fields_by_key
        self._field_decoders: dict[type, dict[str, _Decoder]] = {}

    def encode(self, record: NamedTuple, store_bytes: Callable[[bytes], str]) -> dict[str, object]:
        """Return `record` as JSON data, omitting fields that equal their default.

        `store_bytes` stores a `bytes` value, and returns the name to encode in its place.
        """
        defaults, encoded = record._field_defaults, {}
        for key, field in self._fields_by_key[type(record)].items():
            item = getattr(record, field)
            if field not in defaults or item != defaults[field]:
                is_scalar = type(item) in _SCALAR_TYPES
                encoded[key] = item if is_scalar else self._encode_value(item, store_bytes)
        return encoded

    def _encode_value(self, value: object, store_bytes: Callable[[bytes], str]) -> object:
        if type(value) in _SCALAR_TYPES:
            return value
        if isinstance(value, bytes):
            return store_bytes(value)
        if type(value) is dict:
            return {key: self._encode_value(item, store_bytes) for key, item in value.items()}
        if type(value) is tuple:
            return [self._encode_value(item, store_bytes) for item in value]
        return self.encode(cast(NamedTuple, value), store_bytes)

    def decode[T](self, record_type: type[T], data: object, load_bytes: _BytesLoader) -> T:
        """Return `data` as a `record_type`, skipping unknown keys.

        Raise `ValueError` or `TypeError` if `data` does not match the field types.
        """
        fields = self._fields_by_key[cast(type[NamedTuple], record_type)]
        if record_type not in self._field_decoders:
            hints = get_type_hints(record_type)
            self._field_decoders[record_type] = {
                key: self._create_decoder(hints[field]) for key, field in fields.items()
            }
        decoders = self._field_decoders[record_type]
        return record_type(
            **{
                fields[key]: decoders[key](item, load_bytes)
                for key, item in _check_type(data, dict).items()
                if key in fields
            }
        )

    def _create_decoder(self, hint: object) -> _Decoder:
        if isinstance(hint, TypeAliasType):
            return self._create_decoder(hint.__value__)
        origin, arguments = get_origin(hint), get_args(hint)
        if origin in (UnionType, tuple, dict):
            decode = self._create_decoder(arguments[origin is dict])
            if origin is UnionType:
                return lambda data, load_bytes: None if data is None else decode(data, load_bytes)
            if origin is tuple:
                return lambda data, load_bytes: tuple(
                    [decode(item, load_bytes) for item in _check_type(data, list)]
                )
            return lambda data, load_bytes: {
                key: decode(item, load_bytes) for key, item in _check_type(data, dict).items()
            }
        assert isinstance(hint, type)
        if hint is int:
            return lambda data, load_bytes: _check_integer(data)
        if hint is float:
            return lambda data, load_bytes: data if type(data) is int else _check_type(data, float)
        if hint in _SCALAR_TYPES:
            return lambda data, load_bytes: _check_type(data, hint)
        if hint is bytes:
            return lambda data, load_bytes: load_bytes(_check_type(data, str))
        return lambda data, load_bytes: self.decode(hint, data, load_bytes)


def _check_type[T](data: object, expected_type: type[T]) -> T:
    if type(data) is not expected_type:
        raise ValueError(f"expected {expected_type.__name__}, got {type(data).__name__}")
    return data


def _check_integer(data: object) -> int:
    integer = _check_type(data, int)
    if integer.bit_length() > 64:
        raise ValueError("an integer has more than 64 bits")
    return integer
