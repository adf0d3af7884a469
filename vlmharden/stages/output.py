"""The output folder. Results appear in it whole or not at all, and earlier ones are never destroyed."""

import errno
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from vlmharden.errors import InputError
from vlmharden.report.schema import Report

MODEL, REPORT, PAGE = "model", "report.json", "report.html"
_RESULTS = (REPORT, PAGE, MODEL)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def staged(
    out: Path, results: Sequence[str] = _RESULTS, read: Callable[[Path], object] = Report.read
) -> Iterator[Path]:
    """Yields a hidden folder whose files move into `out` if the block ends well.

    `results` names the files, with their record first, and `read` opens that record or raises.
    """
    out = out.expanduser()
    _check_replaceable(out, results, read)
    created = not out.exists()
    try:
        out.mkdir(parents=True, exist_ok=True)
        staging = Path(tempfile.mkdtemp(prefix=".partial-", dir=out))
    except OSError as error:
        raise InputError(f"Cannot write to {out}: {error.strerror}. Choose another --out.") from None
    try:
        yield staging
        _set_aside(out, results)
        # The record comes last, so that its presence vouches for the rest.
        for path in sorted(staging.iterdir(), key=lambda path: path.name == results[0]):
            path.replace(out / path.name)
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        raise InputError(
            f"The results cannot be written to {out} ({error.strerror}). Free some space there and in the "
            "temporary folder, or choose another --out. The cached features and earlier results are kept."
        ) from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        if created:
            with suppress(OSError):  # Succeeds only if nothing was written.
                out.rmdir()


def check_room(folder: Path, size: int) -> None:
    """Before training, since weights that cannot be saved have spent their privacy budget all the same."""
    if (free := shutil.disk_usage(folder).free) < size:
        raise OSError(
            errno.ENOSPC, f"the model takes {size / 1e6:,.0f} MB, and {free / 1e6:,.0f} MB are free"
        )


def _check_replaceable(out: Path, results: Sequence[str], read: Callable[[Path], object]) -> None:
    if taken := [name for name in results if (out / name).exists()]:
        try:
            read(out / results[0])
        except (OSError, ValueError):
            raise InputError(
                f"{out} already has {' and '.join(taken)}, not from a finished vlmharden run. "
                "Choose another --out."
            ) from None


def _set_aside(out: Path, results: Sequence[str]) -> None:
    """DP noise cannot be drawn again, so an earlier release is irreplaceable."""
    if earlier := [out / name for name in results if (out / name).exists()]:
        (out / "earlier").mkdir(exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=f"{datetime.now(UTC):%Y%m%d-%H%M%S}-", dir=out / "earlier"))
        for path in earlier:
            path.replace(folder / path.name)
