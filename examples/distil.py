"""Distils a language model into a few of its own layers, on the student's samples: python -m examples.distil."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from absl import flags
from matplotlib.figure import Figure
from rich.console import Console
from rich.progress import track
from safetensors import SafetensorError

from examples import llama, on_policy
from examples.kernels import Kernels, Ours, PlainJax
from examples.on_policy import Step
from pallas_kernels.testing.command import Command, one_line

COMMAND = Command("examples.distil", __doc__)
MODEL = flags.DEFINE_string("model", llama.NAME, "The teacher: a folder, or a name on the hub.", COMMAND.flags)
LAYERS = flags.DEFINE_integer(
    "layers", 6, "How many of its layers the student starts from.", 1, flag_values=COMMAND.flags
)
TEXT = flags.DEFINE_string("text", None, "A UTF-8 file to take the prompts from.", COMMAND.flags)
STEPS = flags.DEFINE_integer("steps", 40, "Training steps.", 1, flag_values=COMMAND.flags)
BF16 = flags.DEFINE_bool("bf16", False, "Multiplies in bfloat16, as one would on a TPU.", COMMAND.flags)
TWIN = flags.DEFINE_bool("twin", False, "Runs the plain-JAX loop for all the steps, not just one.", COMMAND.flags)
PLOT = flags.DEFINE_string("plot", "distillation.png", "Where to draw the loss and the mismatch.", COMMAND.flags)

BATCH, PROMPT_LENGTH, SAMPLED = 4, 8, 24
LEARNING_RATE = 1e-3
MOST_BYTES = 2**26
PROMPTS = """The river froze early that year, and the ferry stayed in port. To bake good bread you need flour, water,
salt and time. A prime number has exactly two divisors, one and itself. She opened the letter slowly, because she knew
the handwriting. The moon pulls on the oceans, which is why there are tides. When a program runs slowly, measure it
before you change it. The old town has narrow streets and a market on every Saturday morning."""


def read_text(path: Path) -> str:
    """UTF-8, with or without a byte-order mark, and with any line endings."""
    try:
        if path.stat().st_size > MOST_BYTES:
            raise ValueError(f"expected at most {MOST_BYTES >> 20} MiB, got {path.stat().st_size / 2**20:.0f} MiB")
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"expected UTF-8, got other bytes at offset {error.start}; save it as UTF-8") from error
    if "\0" in text:
        raise ValueError("expected UTF-8 text, got NUL bytes, as UTF-16 has; save it as UTF-8")
    return text


def prompts_from(text: str, folder: Path, most_batches: int) -> np.ndarray:
    """The text in pieces, [batches, BATCH, PROMPT_LENGTH]."""
    from tokenizers import Tokenizer

    per_batch = BATCH * PROMPT_LENGTH
    if not (folder / "tokenizer.json").is_file():
        raise ValueError(f"expected a tokenizer.json in {str(folder)!r}, found none")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    ids = tokenizer.encode(text[: 16 * most_batches * per_batch]).ids[: most_batches * per_batch]
    if len(ids) < per_batch:
        raise ValueError(f"expected at least {per_batch} tokens, got {len(ids)}")
    return np.array(ids[: len(ids) // per_batch * per_batch], np.int32).reshape(-1, BATCH, PROMPT_LENGTH)


def student_of(teacher: llama.Llama, layers: int) -> llama.Llama:
    """The teacher's first and last layers, which matter most."""
    if layers >= teacher.depth:
        raise ValueError(f"expected more than the student's {layers} layers, got {teacher.depth}; lower --layers")
    return teacher.with_layers([*range((layers + 1) // 2), *range(teacher.depth - layers // 2, teacher.depth)])


def summary(name: str, steps: Sequence[Step]) -> str:
    mismatch = np.abs([step.mismatch for step in steps])
    return (
        f"{name}: reverse KL {steps[0].kl:.3f} at first, {steps[-1].kl:.3f} at last. The sampler's log-probability "
        f"differs from the trainer's for {np.count_nonzero(mismatch)} of {mismatch.size} tokens, by up to "
        f"{mismatch.max():.2g}."
    )


def plot(runs: dict[str, list[Step]], path: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    loss_axes, mismatch_axes = figure.subplots(1, 2)
    for name, steps in runs.items():
        loss_axes.plot([step.kl for step in steps], ".-", label=name)
        mismatch_axes.plot([np.abs(step.mismatch).max() for step in steps], ".-")
    loss_axes.set(xlabel="step", ylabel="KL(student ‖ teacher) on the student's samples")
    mismatch_axes.set(xlabel="step", ylabel="largest |trainer − sampler| in log-probability")
    loss_axes.legend()
    figure.savefig(path)


@contextlib.contextmanager
def refusing(flag: str) -> Iterator[None]:
    """Reports a file that cannot be used as a mistake in `flag`."""
    try:
        yield
    except KeyError as error:
        COMMAND.refuse(f"{flag}: it lacks {one_line(error)}")
    except (OSError, ValueError, SafetensorError) as error:
        COMMAND.refuse(f"{flag}: {one_line(error)}")


def main(argv: Sequence[str] | None = None) -> None:
    COMMAND.parse(argv)
    figure = Path(PLOT.value)
    if not figure.parent.is_dir() or figure.suffix not in (".png", ".svg", ".pdf"):
        COMMAND.refuse(f"--plot: expected a .png, .svg or .pdf in a folder that exists, got {str(figure)!r}")
    text_flag, model_flag = f"--text {TEXT.value!r}", f"--model {MODEL.value!r}"
    with refusing(text_flag):
        text = PROMPTS if TEXT.value is None else read_text(Path(TEXT.value))
    with refusing(model_flag):
        folder = llama.folder_of(MODEL.value)
        teacher = llama.Llama.load(folder)
        student = student_of(teacher, LAYERS.value)
    with refusing(model_flag if TEXT.value is None else text_flag):
        prompts = prompts_from(text, folder, STEPS.value)

    def run(kernels: Kernels, steps: int) -> list[Step]:
        loop = on_policy.train(kernels, student, teacher, prompts, SAMPLED, steps, LEARNING_RATE)
        return list(track(loop, kernels.name, steps, console=Console(stderr=True)))

    runs = {
        Ours.name: run(Ours(BF16.value), STEPS.value),
        PlainJax.name: run(PlainJax(BF16.value), STEPS.value if TWIN.value else 1),
    }
    plot(runs, figure)
    print(*(summary(name, steps) for name, steps in runs.items()), f"Wrote {figure}", sep="\n")


if __name__ == "__main__":
    main()
