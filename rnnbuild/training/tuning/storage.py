"""Opens a study in a SQLite file, or in a database that several workers share."""

import os
import time
import warnings
from pathlib import Path
from typing import Any
from urllib.parse import quote

import optuna
import sqlalchemy
from optuna.exceptions import ExperimentalWarning, StorageInternalError
from optuna.storages import RDBStorage
from sqlalchemy.exc import ArgumentError, SQLAlchemyError

from rnnbuild.errors import RnnbuildError

HEARTBEAT_SECONDS = 5
GRACE_SECONDS = 30  # Optuna fails a running trial whose last heartbeat is older than this.
MAX_ATTEMPTS = 4
RETRY_SECONDS = 1


def build_sqlite_url(path: Path) -> sqlalchemy.URL:
    """Return the URL of the SQLite file at `path`. As a SQLite URI, the path need not be valid UTF-8."""
    return sqlalchemy.URL.create("sqlite", database="file:" + quote(os.fsencode(path), safe=""), query={"uri": "true"})


def parse_storage_url(text: str) -> sqlalchemy.URL:
    """Return the URL in `text`. Raise RnnbuildError, without quoting a possible password, if it is invalid."""
    try:
        url = sqlalchemy.make_url(text)
        url.get_dialect()
    except ArgumentError, ValueError:
        raise RnnbuildError(
            "--storage must be a SQLAlchemy database URL, such as postgresql://user@host:5432/database."
        ) from None
    return url


def open_study(url: sqlalchemy.URL, name: str, higher_is_better: bool, seed: int | None) -> optuna.Study:
    """Return the study called `name` in the database at `url`, which is created if it does not exist."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    for attempt in range(MAX_ATTEMPTS):
        if attempt:
            time.sleep(RETRY_SECONDS)  # Another worker may be creating the tables.
        try:
            return optuna.create_study(
                storage=_connect_storage(url),
                study_name=name,
                direction="maximize" if higher_is_better else "minimize",
                sampler=optuna.samplers.TPESampler(seed=seed),
                pruner=optuna.pruners.MedianPruner(n_startup_trials=4, n_warmup_steps=3),
                load_if_exists=True,
            )
        except ImportError:
            raise RnnbuildError(
                f"--storage needs a driver for {url.drivername}. For PostgreSQL, install rnnbuild's `postgres` extra."
            ) from None
        except (SQLAlchemyError, StorageInternalError, RuntimeError, AssertionError) as error:
            reason = summarize_error(error)
    raise RnnbuildError(f"The search database cannot be opened: {reason}")


def summarize_error(error: Exception) -> str:
    """Return the first line of the message of `error`, or its `repr` if it has none."""
    return str(error).partition("\n")[0] or repr(error)


def _connect_storage(url: sqlalchemy.URL) -> RDBStorage:
    # A pooled connection would keep a SQLite file open after the search.
    engine_options: dict[str, Any] = {"poolclass": sqlalchemy.NullPool} if url.get_backend_name() == "sqlite" else {}
    with warnings.catch_warnings(action="ignore", category=ExperimentalWarning):
        return RDBStorage(
            url.render_as_string(hide_password=False),
            engine_options,
            heartbeat_interval=HEARTBEAT_SECONDS,
            grace_period=GRACE_SECONDS,
        )
