"""What all groups of settings share: strict validation, with messages that name the key."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from hydraspeed.errors import ConfigError, suggest

_SPELLINGS = {
    "float32": "fp32",
    "float": "fp32",
    "float16": "fp16",
    "half": "fp16",
    "bfloat16": "bf16",
    "bfp16": "bf16",
}


def type_name(spelling: Any) -> Any:
    """Our name for a number type, from any of its common spellings."""
    if not isinstance(spelling, str):
        return spelling
    name = spelling.strip().lower().removeprefix("torch.")
    return _SPELLINGS.get(name, name)


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"must be a number, not {str(value).lower()}.")
    return value


Number = BeforeValidator(_not_a_flag)
Count = Annotated[int, Field(ge=0), Number]
Positive = Annotated[int, Field(gt=0), Number]
Amount = Annotated[float, Field(gt=0, allow_inf_nan=False), Number]
WireType = Annotated[Literal["auto", "fp32", "fp16", "bf16", "int8"], BeforeValidator(type_name)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, Mapping) and cls.model_config["extra"] == "forbid":
            known = [field.alias or name for name, field in cls.model_fields.items()]
            for key in values:
                if key not in known:
                    raise _UnknownKeyError(str(key), known)
        return values


class _UnknownKeyError(ValueError):
    def __init__(self, key: str, known: list[str]) -> None:
        super().__init__(f"no such key. {suggest(key, known)}")
        self.key = key


SectionT = TypeVar("SectionT", bound=Section)


def validate(section: type[SectionT], values: Mapping[str, Any]) -> SectionT:
    try:
        return section.model_validate(values)
    except ValidationError as error:
        raise ConfigError("\n".join(_describe(fault) for fault in error.errors()[:8])) from None


def _describe(fault: Mapping[str, Any]) -> str:
    path = [str(part) for part in fault["loc"]]
    context, value = fault.get("ctx", {}), fault["input"]
    if isinstance(context.get("error"), _UnknownKeyError):
        path.append(context["error"].key)
    if "error" in context:
        problem = str(context["error"])
    elif fault["type"] == "literal_error":
        choices = [word.strip("',") for word in context["expected"].split() if word != "or"]
        problem = f"{value!r:.80} is not valid. {suggest(str(value), choices)}"
    elif fault["type"] == "missing":
        problem = "a value is required."
    elif fault["type"] == "model_type":
        problem = f"must be a group of keys, not {value!r:.80}."
    else:
        problem = f"{fault['msg'].removeprefix('Input ')}, not {value!r:.80}."
    return f"{'.'.join(path)}: {problem}" if path else problem
