"""`grpo import` turns any file into a valid manifest or a refusal, and never prints a secret."""

import ast
import contextlib
import copy
import functools
import io
import json
import random
import re
import sys
from pathlib import Path

import pytest
import yaml

from fuzz.campaign import IS_LONG, fuzz
from fuzz.mutations import TEXTS, any_value, garbled, mutated, of_same_type
from grpo_api.errors import InputError
from grpo_api.overrides import NoSuchPlace, assign
from grpo_api.validation import parse_object
from grpo_api.yaml_files import MAX_VALUES, _plain, dump_documents, parse_documents
from grpo_cli.importing import kinds
from grpo_cli.importing.command import converted, import_
from grpo_cli.importing.hydra import leaves
from grpo_cli.importing.source import Options, Source
from importing.agents import RAGEN, RLLM, nested
from importing.recipes import GRPO, SFT, from_text
from importing.test_qrag import OWN
from support.runs import ROOT

SECRET = "hf_" + "aB3" * 12
CONFIGS = {"open_r1": [GRPO, SFT], "ragen": [nested(RAGEN)], "rllm": [nested(RLLM)], "qrag": [OWN]}
LAUNCHERS = [
    {
        "distributed_type": "DEEPSPEED",
        "deepspeed_config": {"zero_stage": 3, "offload_optimizer_device": "cpu"},
    },
    {
        "distributed_type": "FSDP",
        "fsdp_config": {"fsdp_version": 2, "fsdp_sharding_strategy": "HYBRID_SHARD"},
    },
    {"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "nvme"}}},
]
FIELDS = [
    "training.maxSteps",
    "rewards.0",
    "rewards.0.name",
    "workers.env",
    "model.name.x",
    "hub.repo",
    "a.0",
]
YAML_PIECES = [
    *(
        ": ",
        "\n",
        "\n  ",
        "\n- ",
        "\n---\n",
        "\t",
        "#",
        "'",
        "&a ",
        "*a",
        "<<: ",
        "? ",
        "|\n",
        "[",
        "{",
        "[" * 400,
    ),
    *(
        f"!!{tag} "
        for tag in ("int", "float", "bool", "null", "str", "map", "seq", "set", "omap", "binary", "timestamp")
    ),
    *(
        "0x",
        "0b",
        "0o9",
        "1:30",
        ".inf",
        "=",
        "9" * 4400,
        '"\\U99999999"',
        '"\\ud800"',
        "%YAML 9.9\n",
        *TEXTS,
    ),
]


@functools.cache
def words_of(importer):
    """The short texts in an importer's source: its keys, and the values that it tells apart."""
    folder = ROOT / "cli/grpo_cli/importing"
    files = [
        *(folder / importer).glob("*.py"),
        *(folder.glob("verl/*.py") if importer in ("ragen", "rllm") else ()),
    ]
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_text())))
    texts = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    return sorted({word for text in texts for word in text.split() if word == text or "_" in word})


@functools.cache
def keys_of(importer):
    """The keys that an importer asks for, whether its config has them or not."""
    keys = set()

    def watch(frame, event, _):
        if event == "call" and "importing" in frame.f_code.co_filename:
            keys.add(key if isinstance(key := frame.f_locals.get("key"), str) else "seed")

    sys.setprofile(watch)
    try:
        for config in CONFIGS[importer]:
            from_text(json.dumps(config))
    finally:
        sys.setprofile(None)
    return sorted(keys | {"defaults"})


@functools.cache
def configs_of(importer):
    pattern = {"open_r1": "[co][op]*/*.yaml"}.get(importer, f"other/{importer}-*.yaml")
    public = sorted((ROOT.parent / "shared/data/recipes").glob(pattern)) if IS_LONG else []
    return CONFIGS[importer], [parse_documents(file.read_text(), "")[0] for file in public]


def changed(rng, config, importer):
    if not isinstance(config, dict) or not config or rng.random() < 0.2:
        return mutated(rng, config)
    own, words = dict(leaves(config)), words_of(importer)
    key = rng.choice(rng.choice([keys_of(importer), keys_of(importer), list(own), words]))
    values = [any_value(rng), of_same_type(rng, own.get(key, 1)), rng.choice(words), rng.random() < 0.5]
    values += [
        rng.choice([0, 1, 2, 8, 0.5]),
        rng.choice([SECRET, f"${{{rng.choice(list(own))}}}", "${mul:2,3}"]),
    ]
    value = rng.choice(values)
    value = rng.choice([value] * 8 + [[value], [value, rng.choice(values)], {rng.choice(words): value}])
    config = copy.deepcopy(config)
    with contextlib.suppress(NoSuchPlace):
        assign(config, key if rng.random() < 0.9 else key.rpartition(".")[0], value)
    return config


def command_line(rng):
    importer = rng.choice(["open_r1", *CONFIGS])
    own, public = configs_of(importer)
    config, files, options = rng.choice(public if public and rng.random() < 0.15 else own), [], {}
    for _ in range(rng.choice([1] * 9 + [2])):
        for _ in range(rng.choice([1, 1, 2, 3])):
            config = changed(rng, config, importer)
        files.append(config)
    if rng.random() < 0.2:
        options |= rng.choice([{"gpus": rng.choice([0, 1, 3, 7])}, {"nodes": rng.choice([2, 3, 512])}])
    if rng.random() < 0.1:
        flag = rng.choice(
            [
                "name",
                *{"open_r1": ["hub_owner"], "rllm": ["dataset", "validation", "workflow"]}.get(importer, ()),
            ]
        )
        options[flag] = rng.choice([*TEXTS, SECRET, "\udcff"])
    if rng.random() < 0.1:
        options["set_"] = [
            f"{rng.choice(rng.choice([FIELDS, keys_of(importer)]))}={json.dumps(any_value(rng))}"
        ]
    if importer == "open_r1" and rng.random() < 0.2:
        options["launcher"] = mutated(rng, rng.choice(LAUNCHERS))
    return files, options | {"sweep": len(files) > 1 and rng.random() < 0.7}


def imported(folder, texts, launcher=None, **options):
    """The manifest's objects, or None for a refusal."""
    files = [folder / f"recipe-{number}.yaml" for number in range(len(texts))]
    for file, text in zip(files, texts, strict=True):
        file.write_bytes(text.encode(errors="surrogatepass"))
    if launcher is not None:
        options["launcher"] = folder / "launcher.yaml"
        options["launcher"].write_text(json.dumps(launcher))
    # Standard error escapes what it cannot encode, and standard output does not.
    output, notes = io.TextIOWrapper(io.BytesIO()), io.StringIO()
    try:
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(notes):
            import_(files, **options)
    except InputError as error:
        message = str(error)
    else:
        manifest = output.buffer.getvalue().decode()
        assert SECRET not in manifest + notes.getvalue()
        documents = parse_documents(manifest, "the manifest")
        json.dumps(documents, allow_nan=False, ensure_ascii=False).encode()  # as kubectl must
        return [parse_object(document, "the manifest") for document in documents]
    assert SECRET not in message
    assert re.search(rf"{re.escape(str(folder))}|--\w+", message), f"it names no file or option: {message}"
    return None


def reordered(value):
    return {key: reordered(value[key]) for key in reversed(value)} if isinstance(value, dict) else value


@pytest.mark.parametrize("importer", CONFIGS)
def test_any_value_under_any_key_is_imported_or_refused(importer):
    """Each change that is accepted stays, so a case goes on to configs with several odd values."""

    def is_imported(config):
        try:
            run = kinds.imported(Source(Path("config.yaml"), _plain(config, [MAX_VALUES])), Options())
        except (InputError, yaml.YAMLError):
            return False
        except BaseException as error:
            error.add_note(f"The config: {config}")
            raise
        converted([run], None, as_sweep=False)
        assert SECRET not in json.dumps(run.written)
        return True

    def check(seed):
        rng = random.Random(seed)
        config = rng.choice(CONFIGS[importer])
        for _ in range(40):
            is_kept = is_imported(candidate := changed(rng, config, importer))
            config = candidate if is_kept else config
            yield "imported" if is_kept else "refused"

    fuzz(lambda rng: rng.randrange(2**32), check, cases=1, reaching=["imported", "refused"])


def test_any_config_gives_a_valid_manifest_or_a_refusal(tmp_path):
    def check(given):
        configs, options = given
        objects = imported(tmp_path, list(map(yaml.safe_dump, configs)), **options)
        if objects and not options["sweep"]:
            others = [yaml.safe_dump(reordered(c), default_flow_style=True, sort_keys=False) for c in configs]
            assert imported(tmp_path, others, **options) == objects, "style and order must not matter"
        return ["imported" if objects else "refused"]

    fuzz(command_line, check, cases=25, reaching=["refused", "imported"])


def test_any_text_is_read_as_yaml_that_can_be_written_again_or_is_refused(tmp_path):
    def make(rng):
        text = rng.choice([yaml.safe_dump, json.dumps])(rng.choice([GRPO, SFT, GRPO | {"a": {"b": [1.5]}}]))
        for _ in range(rng.choice([1, 1, 2, 3])):
            # The start of a value is where tags, anchors and numbers count.
            at = rng.choice([found.end() for found in re.finditer(": |^", text)])
            text = rng.choice(
                [garbled(rng, text, YAML_PIECES), text[:at] + rng.choice(YAML_PIECES) + text[at:]]
            )
        return text

    def check(text):
        met = ["imported" if imported(tmp_path, [text]) else "refused"]
        try:
            documents = parse_documents(text, "text")
        except InputError:
            return ["no YAML"]
        assert json.dumps(parse_documents(dump_documents(documents), "again")) == json.dumps(documents)
        return met

    fuzz(make, check, cases=40, reaching=["imported", "refused", "no YAML"])


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("!!bool maybe", "line 1: not valid YAML: this cannot be read as bool"),
        ('!!int ""', "cannot be read as int"),
        ('!!float ""', "cannot be read as float"),
        ("!!int [1]", "not valid YAML"),
        (r'"\U99999999"', "not valid YAML"),
        (r'"\ud800"', "half of a character"),
        (r'{"\udc00": 1}', "half of a character"),
        ("0x" + "f" * 4000, "over 308 digits"),
    ],
    ids=lambda text: text[:20],
)
def test_value_that_yaml_cannot_build_is_refused(value, cause):
    with pytest.raises(InputError, match=cause):
        parse_documents(f"key: {value}", "recipe.yaml")


def test_emoji_in_json_is_one_character():
    assert parse_documents(json.dumps({"key": "😀"}), "recipe.json") == [{"key": "😀"}]


def test_what_json_cannot_hold_is_refused_by_validation(tmp_path):
    deep = functools.reduce(lambda inner, _: [inner], range(210), 1)
    assert imported(tmp_path, [json.dumps(GRPO)], name="\udcff") is None
    assert imported(tmp_path, [json.dumps(GRPO | {"model_init_kwargs": {"a": deep}})]) is None
