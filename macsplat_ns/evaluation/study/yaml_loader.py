"""A YAML loader for study files that does not guess the types of scalars."""

from typing import Any

import yaml

STRING_TAG = "tag:yaml.org,2002:str"
NULL_TAG = "tag:yaml.org,2002:null"


class StudyLoader(yaml.SafeLoader):
    """Load scalars as the text that was written, and reject duplicate keys.

    YAML 1.1 would read `off` as False, `0.10` as 0.1 and `010` as 8, which corrupts names and paths. Only a mapping's
    null values and the floats `.inf` and `.nan`, which Python spells differently, are converted.
    """

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = []
        for key, _ in node.value:
            if key.value in seen:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} repeats the key {key.value}")
            seen.append(key.value)
            _retag_null(key)
        return super().construct_mapping(node, deep)

    def construct_sequence(self, node: yaml.SequenceNode, deep: bool = False) -> list[Any]:
        for item in node.value:
            _retag_null(item)
        return super().construct_sequence(node, deep)

    def construct_float_text(self, node: yaml.ScalarNode) -> str | float:
        is_finite = any(character.isdigit() for character in node.value)
        return node.value if is_finite else self.construct_yaml_float(node)


def _retag_null(node: yaml.Node) -> None:
    if node.tag == NULL_TAG:
        node.tag = STRING_TAG


def parse_boolean(value: object) -> bool | None:
    """Return the value of a YAML 1.1 boolean such as `true`, `no` or `off`, or None for anything else."""
    return StudyLoader.bool_values.get(str(value).lower())


for type_name in ("bool", "int", "timestamp"):
    StudyLoader.add_constructor(f"tag:yaml.org,2002:{type_name}", StudyLoader.construct_yaml_str)
StudyLoader.add_constructor("tag:yaml.org,2002:float", StudyLoader.construct_float_text)
