"""What the four kinds of plugin have in common: a name and typed options."""

from abc import ABC
from inspect import get_annotations
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict


class Options(BaseModel):
    """One section of the settings. Unknown keys are errors."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


class Plugin(ABC):
    """Subclasses set `name`, and annotate `options` with their own `Options` model if they have any."""

    name: ClassVar[str]
    options: Options

    def __init__(self, options: Options | None = None, **values: Any) -> None:
        self.options = options or self.options_model()(**values)

    @classmethod
    def options_model(cls) -> type[Options]:
        annotations = (get_annotations(base, eval_str=True) for base in cls.__mro__)
        model: type[Options] = next(found["options"] for found in annotations if "options" in found)
        return model
