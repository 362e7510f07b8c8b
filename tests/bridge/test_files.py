import io
import zipfile

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

from tpu_bridge import files, inputs

P = np.float32([[0.5, 0.25, 0.25], [0.125, 0.125, 0.75]])
GOOD = {"log_predictions": np.float32([[-1, -1, -1.328125]] * 2), "targets": P}  # All exact in bfloat16.


def save(path, arrays):
    save_file(arrays, path) if path.suffix == ".safetensors" else np.savez_compressed(path, **arrays)
    return path


@pytest.mark.parametrize(
    ("suffix", "change"),
    [
        *((suffix, dtype) for suffix in (".npz", ".safetensors") for dtype in ("float64", "float16", "bfloat16")),
        (".npz", ">f4"),
        (".npz", "fortran"),
    ],
)
def test_forms_that_users_save(tmp_path, suffix, change):
    arrays = {k: np.asfortranarray(x) if change == "fortran" else x.astype(jnp.dtype(change)) for k, x in GOOD.items()}
    extra = {"tokens": np.arange(2)} if suffix == ".safetensors" else {"notes": np.array([{"pickled": 1}])}
    (case,) = inputs.from_file([], save(tmp_path / f"data{suffix}", arrays | extra))
    assert case.spec.name == "kl_div" and case.load().keys() == GOOD.keys()
    for name, x in case.load().items():
        np.testing.assert_array_equal(np.float32(x), GOOD[name])


@pytest.mark.slow
def test_optional_arguments_are_used(bridge, tmp_path):
    logits = {"student_logits": 2 * np.log([[0.4, 0.6], [np.nan, 1]]), "teacher_logits": 2 * np.log([[0.9, 0.1]] * 2)}
    options = {"where": np.array([1, 0]), "temperature": np.array([2]), "beta": np.array(0.1), "reverse": np.ones(1)}
    outcome = bridge(
        "--input", save(tmp_path / "x.safetensors", logits | options), "--output=json", "--implementation=xla"
    )
    losses = {result["kernel"]: result["loss"]["mean"] for result in outcome.json["results"]}
    assert outcome.code == 0 and losses == pytest.approx({"kl_div_with_logits": 0.750684, "jsd": 0.049920}, abs=1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"log_predictions": P - 100}, "use kl_div_with_logits"),
        ({"targets": 9 * P}, "use kl_div_with_logits"),
        ({"log_predictions": P}, "take their log"),
        ({"targets": np.log(P)}, "log_target=True"),
        ({"targets": P * np.nan}, "targets: expected finite"),
        ({"targets": P.T}, "targets: expected the shape"),
        ({"targets": np.array(["[bold]a"])}, "targets: expected an array of numbers"),
        ({"targets": np.array([{}])}, "never loaded"),
        ({"where": np.array([0.5, 1])}, "where: expected booleans"),
    ],
)
def test_wrong_content(bridge, tmp_path, change, message):
    assert bridge("--input", save(tmp_path / "x.npz", GOOD | change)).refused(message)


def test_wrong_keys(bridge, tmp_path):
    path = save(tmp_path / "x.npz", {"student_logits": P, "teacher_logits": P, "\x1b[2J\n": P})
    outcome = bridge("--kernel=kl_div", "--input", path)
    assert outcome.refused("fit --kernel kl_div_with_logits,jsd") and "\x1b" not in outcome.err


@pytest.mark.parametrize("suffix", [".npz", ".safetensors"])
def test_damaged_files(bridge, tmp_path, suffix):
    path = save(tmp_path / f"x{suffix}", GOOD)
    whole = path.read_bytes()
    for content in (b"", b"text", whole[:-30]):
        path.write_bytes(content)
        assert bridge("--input", path).refused("cannot read")
    assert bridge("--input", tmp_path / f"absent{suffix}").refused("no file")
    assert bridge("--input", tmp_path / "x.pt").refused("expected a .npz or .safetensors")


def test_too_large_is_refused_before_inflating(bridge, tmp_path, monkeypatch):
    path = save(tmp_path / "x.npz", GOOD | {"targets": np.zeros(2**20)})
    monkeypatch.setattr(files, "LIMIT_BYTES", 2**20)
    monkeypatch.setattr(zipfile.ZipFile, "open", pytest.fail)
    assert bridge("--input", path).refused("expected at most")


def test_a_header_that_claims_more_than_it_holds(bridge, tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (2**40,)})
    with zipfile.ZipFile(tmp_path / "x.npz", "w") as archive:
        archive.writestr("targets.npy", header.getvalue())
    assert bridge("--input", tmp_path / "x.npz").refused("its header says")


@pytest.mark.slow
def test_ignored_labels_and_nan(bridge, tmp_path):
    arrays = {
        "hidden": np.float32([[0], [np.nan]]),
        "kernel": np.ones((1, 4)),
        "labels": np.array([1, -100]),
        "soft_cap": np.ones(1),
    }
    outcome = bridge("--input", save(tmp_path / "x.npz", arrays), "--output=json", "--implementation=xla")
    assert outcome.json["results"][0]["loss"]["mean"] == pytest.approx(np.log(4))
    assert bridge("--input", save(tmp_path / "x.npz", arrays | {"labels": np.array([1, 1])})).refused(
        "hidden: expected numbers"
    )


def test_paths_that_cannot_exist(bridge):
    assert bridge("--input", "~nobody-at-all/x.npz").refused("no file")
    assert bridge("--input", "x" * 300 + ".npz").refused("no file")


HEAD = {"hidden": np.ones((2, 3, 4), np.float32), "kernel": np.eye(4, 10, dtype=np.float32)}


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (HEAD | {"labels": np.full((2, 3), 10)}, "labels: expected 0 to 9 or -100, got 10"),
        (HEAD | {"labels": np.full((2, 3), 2**32 + 3)}, "got 4294967299"),
        (
            HEAD | {"teacher_indices": np.full((2, 3, 1), 10), "teacher_log_probs": np.zeros((2, 3, 1))},
            "0 to 9, got 10",
        ),
        (HEAD | {"labels": np.full((2, 3), -100)}, "every row is masked"),
        (GOOD | {"where": np.zeros(2, bool)}, "every row is masked"),
        ({name: x[:0] for name, x in GOOD.items()}, "the empty shape (0, 3)"),
        ({"x": P, "kernel": np.ones((1, 3, 2)), "group_sizes": np.zeros(1, int)}, "every row is masked"),
    ],
)
def test_content_that_would_give_nan_or_check_nothing(bridge, tmp_path, arrays, message):
    assert bridge("--input", save(tmp_path / "x.npz", arrays)).refused(message)


@pytest.mark.parametrize(("shape", "header_bytes"), [((0, 10**30), None), ((2, 3), 30)], ids=["absurd", "cut"])
def test_a_damaged_header(bridge, tmp_path, shape, header_bytes):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": shape})
    content = bytearray(header.getvalue())
    content[8] = header_bytes or content[8]
    with zipfile.ZipFile(tmp_path / "x.npz", "w") as archive:
        archive.writestr("targets.npy", bytes(content))
    assert bridge("--input", tmp_path / "x.npz").refused("cannot read")


@pytest.mark.slow
def test_return_parts(bridge, tmp_path):
    teacher = {"teacher_indices": np.ones((2, 3, 1), int), "teacher_log_probs": np.zeros((2, 3, 1))}
    path = save(tmp_path / "x.npz", HEAD | teacher | {"return_parts": np.array(True)})
    outcome = bridge("--input", path, "--output=json", "--implementation=xla")
    assert outcome.code == 0 and outcome.json["results"][0]["loss"]["mean"] == pytest.approx(np.log(4 + 6 / np.e))


def test_a_result_below_its_tolerance_is_inconclusive(bridge, tmp_path):
    """The KL of rounded probabilities from themselves is smaller than a v5e's error in it."""
    targets = np.random.default_rng(0).dirichlet(np.ones(1000), 8).astype(np.float32)
    path = save(tmp_path / "x.npz", {"log_predictions": np.log(targets), "targets": targets})
    outcome = bridge("--input", path, "--implementation=xla", "--emulate=v5e")
    assert outcome.code == 1 and "INCONCLUSIVE" in outcome.out and "tolerance exceeds the values" in outcome.out
