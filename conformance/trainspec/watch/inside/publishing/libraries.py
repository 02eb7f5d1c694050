"""Switches off the libraries that upload from compiled code, or that need more of a server than an empty answer."""

from __future__ import annotations

import concurrent.futures
import functools
import importlib
import inspect
import os
import sys
from typing import Callable

from trainspec.watch.inside.patching import argument, when_imported, wrap
from trainspec.watch.inside.publishing.notices import hold_back, refuse
from trainspec.watch.inside.witness import witness

_HUB_WRITERS = (
    *("create_repo", "create_commit", "preupload_lfs_files", "upload_folder", "upload_large_folder"),
    *("batch_bucket_files", "sync_bucket"),
)
_FILE_IO = "tensorflow.python.lib.io._pywrap_file_io"
# Functions that hand a path to compiled code, which may write to an object store, and the path's argument.
_PATH_WRITERS = {
    **{(_FILE_IO, name): (0, "") for name in ("WritableFile", "CreateDir", "RecursivelyCreateDir")},
    **{(_FILE_IO, name): (0, "") for name in ("DeleteFile", "DeleteRecursively")},
    **{(_FILE_IO, name): (1, "") for name in ("CopyFile", "RenameFile")},
    ("tensorflow.python.checkpoint.checkpoint", "Checkpoint._write"): (1, "file_prefix"),
    ("tensorflow.python.training.saver", "Saver.save"): (2, "save_path"),
    ("tensorflow.python.ops.summary_ops_v2", "create_file_writer_v2"): (0, "logdir"),
    ("tensorflow.python.summary.writer.writer", "FileWriter.__init__"): (1, "logdir"),
}


def install() -> None:
    when_imported("huggingface_hub.hf_api", _hold_back_hub)
    when_imported("wandb", _hold_back_wandb)
    when_imported("mlflow", _hold_back_mlflow)
    for (module, path), place in _PATH_WRITERS.items():
        when_imported(module, functools.partial(_refuse_remote_paths, module, path, *place))


def _is_remote(path: object) -> bool:
    text = os.fsdecode(path) if isinstance(path, (str, bytes, os.PathLike)) else ""
    return "://" in text and not text.startswith(("file:", "ram:", "sqlite:"))


def _refuse_remote_paths(module: str, path: str, position: int, keyword: str) -> None:
    holder, _, name = path.rpartition(".")
    found = sys.modules[module]

    @wrap(getattr(found, holder, None) if holder else found, name)
    def write(function: Callable[..., object], *args: object, **kwargs: object) -> object:
        target = argument(args, kwargs, position, keyword)
        if _is_remote(target):
            raise refuse(f"a write to {os.fsdecode(target)}")
        return function(*args, **kwargs)


def _hold_back_hub() -> None:
    hub = sys.modules["huggingface_hub.hf_api"]

    def write(function: Callable[..., object], api: object, *args: object, **kwargs: object) -> object:
        repository = argument(args, kwargs, 0, "repo_id", "bucket")
        hold_back(f"a push to {repository} on the Hugging Face Hub")
        address = f"{hub.constants.ENDPOINT}/{repository if '/' in repository else f'user/{repository}'}"
        if function.__name__ == "create_repo":
            return hub.RepoUrl(address)
        if function.__name__ not in ("create_commit", "upload_folder"):
            return None
        commit = hub.CommitInfo(f"{address}/commit/0", commit_message="", commit_description="", oid="0")
        if not kwargs.get("run_as_future"):
            return commit
        future: concurrent.futures.Future[object] = concurrent.futures.Future()
        future.set_result(commit)
        return future

    for name in _HUB_WRITERS:
        wrap(hub.HfApi, name)(write)
        # The module's functions are the methods of one instance.
        if inspect.ismethod(getattr(hub, name, None)):
            setattr(hub, name, getattr(hub.api, name))


def _hold_back_wandb() -> None:
    wandb = sys.modules["wandb"]

    @wrap(wandb, "init")
    def _(init: Callable[..., object], *args: object, **kwargs: object) -> object:
        hold_back("a Weights & Biases run")
        return init(*args, **{**kwargs, "mode": "disabled"})

    wrap(wandb, "login")(lambda login, *args, **kwargs: True)


def _hold_back_mlflow() -> None:
    """Runs go to a store in the sandbox."""
    registry = importlib.import_module("mlflow.tracking._tracking_service.registry").TrackingStoreRegistry

    @wrap(registry, "_get_store_with_resolved_uri")
    def _(get_store: Callable[..., object], stores: object, uri: str, *others: str | None) -> object:
        if _is_remote(uri) or uri.startswith("databricks"):
            hold_back("an MLflow run")
            os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
            local = f"file://{witness.orders.events}/mlflow"
            return get_store(stores, local, *(other and local for other in others))
        return get_store(stores, uri, *others)
