"""The base class of every group of options, and the types that they share."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from rnnbuild.errors import RnnbuildError, suggest_name

MAX_WIDTH = 16_384

Count = Annotated[int, Field(ge=1)]
Width = Annotated[int, Field(ge=1, le=MAX_WIDTH)]
Rate = Annotated[float, Field(ge=0, lt=1)]

Keys = tuple[str | int, ...]


class ValidationIssue(NamedTuple):
    """An error in the option at the path `keys`."""

    keys: Keys
    reason: str
    is_ignored: bool = False  # The option is valid, but has no effect.


class Options(BaseModel):
    """A field's type, default and docstring define its validation, its schema and its entry in the manual."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )

    @classmethod
    def parse_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        """Return validated options from Python keyword arguments. Errors name the argument, not a file position."""
        for name in arguments.keys() - cls.model_fields.keys():
            raise RnnbuildError(f"There is no option {name!r} here. {suggest_name(name, cls.model_fields)}")
        try:
            options = cls.model_validate(arguments)
        except ValidationError as error:
            details = error.errors()[0]
            raise RnnbuildError(f"{details['loc'][0]}: {details['msg']}, but got {details['input']!r}.") from None
        for issue in options.find_issues():
            raise RnnbuildError(f"{issue.keys[0]} {issue.reason}.")
        return options

    def find_issues(self) -> Iterator[ValidationIssue]:
        """Yield an issue for each invalid combination of this group's options."""
        return iter(())

    def reject_ignored_options(self, condition: str, *names: str) -> Iterator[ValidationIssue]:
        """Yield an issue for each of `names` that is set explicitly, since it has no effect under `condition`."""
        for name in names:
            if name in self.model_fields_set and getattr(self, name) is not None:
                yield ValidationIssue((name,), f"has no effect {condition}", is_ignored=True)

    def find_all_issues(self) -> Iterator[ValidationIssue]:
        """Yield the issues of this group and of all nested groups."""
        yield from self.find_issues()
        for name, value in self:
            if isinstance(value, Options):
                yield from prefix_issues(name, value.find_all_issues())


def prefix_issues(name: str, issues: Iterable[ValidationIssue]) -> Iterator[ValidationIssue]:
    return (issue._replace(keys=(name, *issue.keys)) for issue in issues)
