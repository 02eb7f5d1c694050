"""Switches off the libraries that upload from compiled code, or that need more of a server than an empty answer."""

from __future__ import annotations

import concurrent.futures
import functools
import inspect
import os
import re
from types import ModuleType

from trainspec.watch.recorders.patching import Call, Original
from trainspec.watch.recorders.publishing.programs import log_held_back, refusal
from trainspec.watch.recorders.watcher import Watcher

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
# PyArrow's writers, the argument with the path, and the one with its file system.
_ARROW_WRITERS = {
    ("pyarrow.parquet", "ParquetWriter.__init__"): (1, "where", "filesystem"),
    ("pyarrow.dataset", "write_dataset"): (1, "base_dir", "filesystem"),
    ("pyarrow.fs", "copy_files"): (1, "destination", "destination_filesystem"),
}
_OBJECT_STORES = ("s3", "gcs", "abfs", "hdfs")
_STORE_IN_A_SPEC = re.compile(r"\b(gs|s3)://|'driver': '(gcs|gcs_grpc|s3)'")


def install(watcher: Watcher) -> None:
    log = watcher.config.held_back

    def write_path(position: int, keyword: str, write: Original, *args: object, **kwargs: object) -> object:
        target = Call(args, kwargs).get(position, keyword)
        if _is_remote(target):
            raise refusal(log, f"a write to {os.fsdecode(target)}")
        return write(*args, **kwargs)

    def write_arrow(
        position: int, keyword: str, system: str, write: Original, *args: object, **kwargs: object
    ) -> object:
        given = Call(args, kwargs).get(position + 2, system)
        if getattr(getattr(given, "base_fs", given), "type_name", "") in _OBJECT_STORES:
            raise refusal(log, "a write to an object store by PyArrow")
        return write_path(position, keyword, write, *args, **kwargs)

    def open_tensorstore(open_: Original, *args: object, **kwargs: object) -> object:
        """Orbax writes its checkpoints through this."""
        spec = Call(args, kwargs).get(0, "spec")
        text = str([spec.to_json() if hasattr(spec, "to_json") else spec, kwargs])
        if not _STORE_IN_A_SPEC.search(text):
            return open_(*args, **kwargs)
        if re.search(r"'(write|create|delete_existing)': True", text):
            raise refusal(log, "a write to an object store by TensorStore")
        return open_(*args, **{**kwargs, "read": True, "write": False})

    def start_wandb(init: Original, *args: object, **kwargs: object) -> object:
        log_held_back(log, "a Weights & Biases run")
        return init(*args, **{**kwargs, "mode": "disabled"})

    def mlflow_store(get_store: Original, stores: object, uri: str, *others: str | None) -> object:
        """Runs go to a store in the sandbox."""
        if not (_is_remote(uri) or uri.startswith("databricks")):
            return get_store(stores, uri, *others)
        log_held_back(log, "an MLflow run")
        os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
        local = f"file://{watcher.config.events}/mlflow"
        return get_store(stores, local, *(other and local for other in others))

    watcher.when_imported("huggingface_hub.hf_api", functools.partial(_hold_back_hub, watcher))
    watcher.patch("wandb", "init", start_wandb)
    watcher.patch("wandb", "login", lambda login, *args, **kwargs: True)
    registry = "mlflow.tracking._tracking_service.registry"
    watcher.patch(registry, "TrackingStoreRegistry._get_store_with_resolved_uri", mlflow_store)
    for (module, path), place in _PATH_WRITERS.items():
        watcher.patch(module, path, functools.partial(write_path, *place))
    for (module, path), arguments in _ARROW_WRITERS.items():
        watcher.patch(module, path, functools.partial(write_arrow, *arguments))
    watcher.patch("tensorstore", "open", open_tensorstore)


def _is_remote(path: object) -> bool:
    text = os.fsdecode(path) if isinstance(path, (str, bytes, os.PathLike)) else ""
    return "://" in text and not text.startswith(("file:", "ram:", "sqlite:"))


def _hold_back_hub(watcher: Watcher, hub: ModuleType) -> None:
    def write(function: Original, api: object, *args: object, **kwargs: object) -> object:
        repository = Call(args, kwargs).get(0, "repo_id", "bucket")
        log_held_back(watcher.config.held_back, f"a push to {repository} on the Hugging Face Hub")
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
        watcher.patch(hub.HfApi, name, write)
        # The module's functions are the methods of one instance.
        if inspect.ismethod(getattr(hub, name, None)):
            setattr(hub, name, getattr(hub.api, name))
