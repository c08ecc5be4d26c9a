import pytest

from grpo_api.errors import InputError
from grpo_api.yaml_files import parse_documents, read_documents


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("a: 1e-6", {"a": 1e-6}),
        ("a: 2025-01-01", {"a": "2025-01-01"}),
        ("a: 1:30", {"a": "1:30"}),
        ("a: 8.0", {"a": 8}),
        ("a: &x {b: 1, c: 2}\nd: {<<: *x, c: 3}", {"a": {"b": 1, "c": 2}, "d": {"b": 1, "c": 3}}),
        ("---\n# nothing\n---\na: 1\na: 1\n---\n", {"a": 1}),
    ],
)
def test_values_are_read_as_kubectl_reads_them(text, value):
    assert parse_documents(text, "f") == [value]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_windows_files_are_read(tmp_path, encoding):
    (tmp_path / "f").write_bytes("a: Name the price at the café\r\nb: 2\r\n".encode(encoding))
    assert read_documents(tmp_path / "f") == [{"a": "Name the price at the café", "b": 2}]


LAUGHS = "a0: &a0 [1, 1]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a: 1\nb: 2\na: 3", "line 3.*also set on line 1"),
        (b"a:\n\tb: 1", "line 2.*not tabs"),
        ("a: é\nb: €".encode()[:-1], "line 2.*UTF-8"),
        (b"a: &a [*a]", "holds itself"),
        (LAUGHS.encode(), "more than 200,000 values"),
        (b"#" * (3 * 2**20 + 1), "larger than 3 MiB"),
    ],
    ids=["repeated key", "tabs", "cut character", "cycle", "anchors", "size"],
)
def test_bad_file_is_refused_with_its_cause(tmp_path, content, message):
    (tmp_path / "f").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_documents(tmp_path / "f")
