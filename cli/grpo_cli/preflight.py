"""`grpo preflight`: the checks that precede training, on this machine."""

import contextlib
import functools
import importlib.util
import json
import os
import secrets
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from grpo_api.base import Json
from grpo_api.contract import Env
from grpo_api.errors import InputError, Outage
from grpo_api.object_storage import export_in, is_url
from grpo_api.preflight import Check
from grpo_api.retriever import RetrieverRunSpec
from grpo_api.run import Run
from grpo_api.service_keys import Keys, key_variables, read_keys
from grpo_cli import manifests
from grpo_cli.graders import local_router
from grpo_cli.manifests import FileArgument, Manifest, SetOption
from grpo_cli.stored_runs import access_of, open_run
from grpo_cli.streams import stdout_to_stderr

if TYPE_CHECKING:
    from grpo_trainer.storage.objects.access import Access

_SHELF = "runs"


def _files(manifest: Manifest, kind: str, name: str | None) -> dict[str, bytes] | None:
    """Of a ConfigMap or Secret of the manifest."""
    from grpo_operator.local.node import files_of

    found: Json | None = next(
        (obj for obj in manifest.companions if (obj["kind"], obj["metadata"]["name"]) == (kind, name)), None
    )
    try:
        return None if found is None else files_of(found)
    except InputError as error:
        raise InputError(f"{manifest.path}: {error}") from None


@contextlib.contextmanager
def _as_in_its_pod(manifest: Manifest, run: Run) -> Iterator[None]:
    """The folder, the variables and the reward modules that `grpo run` would give it."""
    spec, path, environment = run.spec, list(sys.path), dict(os.environ)
    variables = {v.name: v.value for v in spec.preflight.env or spec.workers.env or () if v.value is not None}
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        folders = [
            str(manifest.work_dir(run).absolute()),
            *filter(None, variables.get("PYTHONPATH", "").split(":")),
        ]
        for name in dict.fromkeys(spec.config_maps):
            (folder := Path(scratch, name)).mkdir()
            folders.append(str(folder))
            for file, content in (_files(manifest, "ConfigMap", name) or {}).items():
                (folder / Path(file).name).write_bytes(content)
        stack.enter_context(contextlib.chdir(folders[0]))
        stack.enter_context(stdout_to_stderr())
        sys.path += folders
        os.environ.update(variables)
        try:
            yield
        finally:
            sys.path[:] = path
            for name in variables:
                os.environ.pop(name, None)
            os.environ.update(environment)
            # Another run's ConfigMap may hold another module of the same name.
            for name, module in list(sys.modules.items()):
                if str(getattr(module, "__dict__", {}).get("__file__")).startswith(scratch):
                    del sys.modules[name]


class _Checker:
    def __init__(self, manifest: Manifest, stack: contextlib.ExitStack) -> None:
        from grpo_trainer.preflight.memo import Memo

        self._manifest, self._stack, self._memo = manifest, stack, Memo()
        self._shelf, self._token = Path(_SHELF).absolute(), secrets.token_urlsafe()

    @functools.cached_property
    def _router(self) -> str | InputError:
        try:
            return self._stack.enter_context(local_router(self._token))
        except InputError as error:
            return error

    def _identified(self, run: Run) -> Run:
        """With the identity of its earlier start here, whose revisions on the Hub are its own."""
        from grpo_operator.local.folders import RUN_FILE, load_object

        for file in (*self._shelf.glob(f"*/{RUN_FILE}"), *self._shelf.glob(f"*/*/{RUN_FILE}")):
            with contextlib.suppress(InputError):
                old = load_object(file.parent)
                if (old.kind, old.metadata.name) == (run.kind, run.metadata.name):
                    return run.model_copy(update={"metadata": old.metadata})
        return run

    def _check_hub(self, run: Run) -> list[Check]:
        from huggingface_hub import get_token

        from grpo_trainer.preflight.hub import check_hub
        from grpo_trainer.preflight.verdicts import warning

        hub = run.spec.hub
        given = (_files(self._manifest, "Secret", hub.secret_name) or {}).get("HF_TOKEN", b"")
        token = given.decode(errors="replace").strip() or get_token()
        if hub.secret_name and not token:
            message = f"The token for {hub.repo} is in a Secret. To check it here, set HF_TOKEN."
            return [warning("hub", "NotChecked", message)]
        return check_hub(self._identified(run), token) if hub.repo else []

    def _access(self, run: Run) -> "Access":
        return access_of(run.spec.storage, self._manifest.companions)

    def _check_store(self, run: Run) -> list[Check]:
        from grpo_operator.resources.object_storage import folder_url
        from grpo_trainer.core.errors import RunFailure
        from grpo_trainer.preflight.verdicts import verdict, warning
        from grpo_trainer.storage.objects.bucket import Bucket
        from grpo_trainer.storage.objects.probe import probe

        if (url := folder_url(self._identified(run))) is None:
            return []
        if not (access := self._access(run)).has_keys_for(url):
            message = (
                f"The credentials for {run.spec.storage.url} are on the cluster. To check it here, set them."
            )
            return [warning("disk", "NotChecked", message)]
        try:
            probe(Bucket(url, access))
        except RunFailure as error:
            return [verdict("disk", "Error", error.reason, str(error))]
        except Outage as error:  # it may be in reach only from the cluster
            return [warning("disk", "NotChecked", str(error))]
        return []

    def _reader_key(self, run: Run) -> str | None:
        reader = run.spec.reader if isinstance(run.spec, RetrieverRunSpec) else None
        secret = _files(self._manifest, "Secret", reader.secret_name if reader else None) or {}
        return secret.get(Env.READER_KEY, b"").decode(errors="replace") or os.environ.get(Env.READER_KEY)

    def _service_keys(self, run: Run) -> Keys:
        """Those that the file's Secrets have, or else the shell."""
        refs, env = run.spec.service_keys, dict(os.environ)
        for ref, variable in key_variables(refs).items():
            if key := (_files(self._manifest, "Secret", ref.secret) or {}).get(ref.name):
                env[variable] = key.decode(errors="replace")
        return read_keys(refs, env)

    def check(self, run: Run) -> list[Check]:
        from grpo_api.status import Origin
        from grpo_operator import origin
        from grpo_operator.local.folders import source_of
        from grpo_trainer.preflight.inspector import inspect
        from grpo_trainer.preflight.surroundings import Surroundings
        from grpo_trainer.preflight.verdicts import settle, warning
        from grpo_trainer.runtime.pod import with_model_in

        found, has_model, router = [*self._check_hub(run), *self._check_store(run)], True, None
        fetched = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="grpo-")))
        try:
            if source := source_of(run, self._shelf):
                found_in = origin.choose(run.spec.model, source[0])
                assert isinstance(found_in, Origin)
                if found_in.url:
                    url, step = export_in(found_in.url)
                    open_run(url, fetched, self._access(run)).fetch_export(
                        step, fetched / "model", with_weights=False
                    )
                folder = fetched / "model" if found_in.url else source[1]
                run = with_model_in(run, str(folder)) if folder else run.with_origin(found_in)
        except (InputError, Outage):
            has_model, wanted = False, run.spec.model.from_run
            message = (
                f"The model is {run.spec.model.label}, which {_SHELF}/{wanted and wanted.name} does not hold "
                "yet. Checks that need it were left out. Train that run first, or add "
                "--set model.fromRun=null --set model.name=ITS_STARTING_MODEL."
            )
            found.append(warning("model", "NotChecked", message))
        if run.spec.runs_code and isinstance(router := self._router, InputError):
            cause = str(router).partition("; or name a router")[0]
            found.append(warning("rewards", "NotChecked", f"No program was run, as {cause}."))
        with _as_in_its_pod(self._manifest, run):
            resume = run.spec.resume_from
            resume_dir = Path(resume.folder) if resume else None
            if resume and resume.claim_name and not Path(resume.folder).exists():
                message = f"The checkpoint is on the claim {resume.claim_name}, which cannot be read here."
                found.append(warning("resume", "NotChecked", message))
                resume_dir = None
            elif resume and is_url(resume.folder):
                try:
                    open_run(
                        resume.folder, resume_dir := fetched / "resumed", self._access(run)
                    ).pull_for_choosing()
                except (InputError, Outage) as error:
                    found.append(warning("resume", "NotChecked", str(error)))
                    resume_dir = None
            here = Surroundings(
                has_model=has_model,
                resume_dir=resume_dir,
                sandbox_url=router if isinstance(router, str) else None,
                sandbox_token=self._token,
                has_pods=False,
                reader_key=self._reader_key(run),
                service_keys=self._service_keys(run),
            )
            return settle([*found, *inspect(run.spec, here, self._memo)], run.spec.preflight.warn_only)


def _print(run: Run, checks: list[Check], *, as_json: bool) -> None:
    from grpo_trainer.preflight.verdicts import line

    if as_json:
        report = {"kind": run.kind, "name": run.metadata.name, "checks": [c.to_json() for c in checks]}
        print(json.dumps(report), flush=True)
        return
    errors, warnings = (sum(check.level == level for check in checks) for level in ("Error", "Warning"))
    heading = f"{run.kind} {run.metadata.name}. Errors: {errors}. Warnings: {warnings}."
    print(heading, *(f"  {line(check)}" for check in checks), sep="\n", flush=True)


def preflight(
    file: FileArgument,
    set_: SetOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one line of JSON for each run.")] = False,
) -> None:
    """Check each run's model, data, rewards and sizes. It needs no GPU, and exits 1 if a check fails."""
    manifest, has_errors = manifests.load(file, set_), False
    if importlib.util.find_spec("transformers") is None:
        raise InputError(
            "grpo preflight needs the trainer's libraries. Install the `trainer` extra, or run "
            "`make install`."
        )
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    with contextlib.ExitStack() as stack:
        checker = _Checker(manifest, stack)
        for run in manifest.runs:
            checks = checker.check(run)
            _print(run, checks, as_json=as_json)
            has_errors |= any(check.level == "Error" for check in checks)
    raise typer.Exit(1 if has_errors else 0)
