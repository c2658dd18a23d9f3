"""Loading the models that Transformers and diffusers define."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from magus_engines.errors import MagusError, ModelError, first_line, lack_of_room
from magus_engines.utils.progress import own_progress
from magus_engines.utils.thread_isolation import patching_lock


@contextmanager
def loading(name: str, setting: str) -> Iterator[None]:
    """One thread at a time. A failure names the model and the profile's key for it."""
    with patching_lock, explained(name, setting):
        yield


@contextmanager
def explained(name: str, setting: str) -> Iterator[None]:
    if Path(name).is_absolute() and not Path(name).exists():  # or the hub would be asked for it
        raise ModelError(
            f"cannot load {name} (there is no such folder); "
            f"check {setting} in the profile, or export the bundle with that model"
        )
    try:
        with own_progress(name):
            yield
    except MagusError:
        raise
    except Exception as error:  # the libraries' errors share no other base
        if cause := lack_of_room(error):
            raise MagusError(f"cannot store {name}: {cause}; free some space") from error
        raise ModelError(
            f"cannot load {name} ({loading_cause(error)}); "
            f"check {setting} in the profile, and for a hub model your access to the hub"
        ) from error


def loading_cause(error: BaseException) -> str:
    """The libraries wrap a failure to reach the hub in errors that only guess at it."""
    import httpx2
    from huggingface_hub import errors

    cause: BaseException | None = error
    while cause:
        if isinstance(cause, errors.OfflineModeIsEnabled):
            return "it has not been downloaded, and HF_HUB_OFFLINE is set"
        if isinstance(cause, errors.GatedRepoError):
            return "it is gated, and needs an accepted licence and `hf auth login`"
        if isinstance(cause, errors.RepositoryNotFoundError):
            return "the hub has no such model, or it is private"
        if isinstance(cause, errors.HfHubHTTPError):
            return f"the hub answered {cause.response.status_code} {cause.response.reason_phrase}"
        if isinstance(cause, httpx2.TransportError):
            return f"the hub cannot be reached: {first_line(cause)[:200]}"
        cause = cause.__cause__
    return first_line(error)[:200]
