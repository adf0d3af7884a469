"""The plugins, settings and repositories that a run used, as the report names them: never by a path."""

import os
from collections.abc import Iterable, Mapping
from inspect import cleandoc
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

from vlmharden.checkpoint.checkpoint import Family
from vlmharden.hub.origin import read_origin
from vlmharden.measure.audit import Audit
from vlmharden.models.public import PublicEncoder
from vlmharden.privacy.mitigation import Mitigation
from vlmharden.report.schema import PluginKind, SecondSource, UsedEncoder, UsedPlugin
from vlmharden.stages.session import Session

if TYPE_CHECKING:
    from vlmharden.hub.pull import Source

_KINDS: dict[type, PluginKind] = {Audit: "audit", Mitigation: "mitigation", Family: "family"}


def used_plugins(session: Session, names: Iterable[str]) -> list[UsedPlugin]:
    used = []
    for name in dict.fromkeys(names):
        plugin = session.registry.classes[name]
        summary = cleandoc(plugin.__doc__ or "").partition("\n\n")[0]
        used.append(
            UsedPlugin(
                name=name,
                kind=next(
                    (word for kind, word in _KINDS.items() if issubclass(plugin, kind)), "cohort format"
                ),
                origin=session.registry.origins[name],
                description=" ".join(summary.split()),
                gives_up=getattr(plugin, "gives_up", ""),
            )
        )
    return used


def used_settings(session: Session, sections: Iterable[str]) -> dict[str, dict[str, Any]]:
    return {name: _without_paths(session.settings.section(name).model_dump()) for name in sections}


def used_encoder(encoder: PublicEncoder) -> UsedEncoder:
    source, sides = encoder.source, [side for side in ("image", "text") if getattr(encoder, side)]
    return UsedEncoder(repo_id=source.repo_id, commit=source.commit, sides=sides, digest=encoder.digest)


def second_sources(source: "Source", family: Family) -> list[SecondSource]:
    """From the record that `pull` left, and from the Hub's cache for what loading has just fetched."""
    from huggingface_hub import try_to_load_from_cache  # Too slow an import for an audit of embeddings.

    from vlmharden.hub.client import is_repo_id

    found: dict[str, str | None] = {}
    if origin := read_origin(source.folder):
        intact = origin.commit == source.commit
        found = {each.repo_id: each.commit if intact else None for each in origin.companions if each.repo_id}
    for each in family.companions(source.folder):
        if is_repo_id(each.source) and not (source.folder / each.source).is_dir():
            paths = (try_to_load_from_cache(each.source, name) for name in each.essential)
            found[each.source] = next(
                (Path(path).parent.name for path in paths if isinstance(path, str)), None
            )
    return [SecondSource(repo_id=repo_id, commit=commit) for repo_id, commit in found.items()]


def _without_paths(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _without_paths(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_without_paths(item) for item in value]
    # Unlike Path.exists, this does not raise on a long sentence.
    local = isinstance(value, str) and os.sep in value and os.path.exists(os.path.expanduser(value))  # noqa: PTH110, PTH111
    return "(a local path)" if local or isinstance(value, PurePath) else value
