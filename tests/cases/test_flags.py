# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Every flag of the FSDP and pipeline cases changes the run or is refused, in every family."""

import functools
import json
import runpy
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import tokenizers

from seatrial import kit
from tests.ranks import Job
from tests.support import FSDP, PIPELINE, ROOT, script

PRESET = """
format = 1
[model]
vocab_size = 256
hidden_width = 16
num_layers = 1
num_heads = 4
num_key_value_heads = 2
intermediate_size = 16
[run]
max_context_width = 8
train_batch_size = 2
max_steps = 4
checkpoint_freq = 0
dataset = "HOME/a.txt"
lr = 1e-2
"""
TINY = "--model=HOME/tiny.toml"
FRESH = {
    "llama": TINY,
    "mixtral": f"{TINY} --model_type=mixtral --num_local_experts=4",
    "dense": f"{TINY} --model_type=gpt2",
    "moe": f"{TINY} --model_type=qwen3_moe --num_local_experts=4 --num_experts_per_tok=2 --intermediate_size=16",
}
TUNING = "--dataset=HOME/a.txt --max_context_width=8 --train_batch_size=2 --max_steps=4 --lr=1e-2"
FAMILIES = FRESH | {f"tuned-{name}": f"--init_from=HOME/{name} {TUNING}" for name in FRESH}
ALL, NEW = " ".join(FAMILIES), " ".join(FRESH)


class Row(NamedTuple):
    observe: str
    """A function of every_flag.py."""
    value: str | None
    changes: str = ALL
    """The families that it changes. The others must refuse it."""
    beside: str = ""
    """What both runs get."""


def of_the_script(value, beside=""):
    """train.py and pipeline.py handle these alike for any model, and a whole run is slow. So one family stands in."""
    return [Row("whole_run", value, "llama", beside)]


def of_every_case(value, beside=""):
    """They go to `start_run`, whose own tests show what each does."""
    return [Row("options", value, "llama", beside)]


ROWS = {
    "--model": [Row("losses", "HOME/wide.toml", NEW)],
    "--model_type": [Row("losses", "mistral", "llama dense")],
    "--vocab_size": [Row("losses", "260", NEW)],
    "--hidden_width": [Row("losses", "32", NEW)],
    "--num_heads": [Row("losses", "2", NEW)],
    "--num_key_value_heads": [Row("losses", "1", "llama mixtral moe")],
    "--intermediate_size": [Row("losses", "32", "llama mixtral moe")],
    "--num_layers": [Row("losses", "2", NEW)],
    "--tie_embeddings": [Row("losses", "1", NEW)],
    "--num_local_experts": [Row("losses", "3", "mixtral moe")],
    "--num_experts_per_tok": [Row("losses", "1", "mixtral moe")],
    "--router_aux_loss_coef": [Row("losses", "1", "mixtral moe tuned-mixtral tuned-moe")],
    "--model_config": [
        Row("losses", "rms_norm_eps=0.1", "llama mixtral moe tuned-llama tuned-mixtral tuned-moe"),
        Row("losses", "router_aux_loss_coef=1.0", "mixtral moe tuned-mixtral tuned-moe"),
        Row("losses", "sliding_window=2", "mixtral tuned-mixtral"),
    ],
    "--initializer_range": [Row("losses", "0.1", NEW)],
    "--rotary_emb_base": [Row("losses", "3", "llama mixtral moe")],
    "--rotary_pct": [Row("losses", "0.5", ""), Row("losses", "1", "llama dense", "--model_type=gpt_neox")],
    **{f"--{name}_pdrop": [Row("losses", "0.5", "dense tuned-dense")] for name in ("resid", "embd", "attn")},
    "--summary_first_pdrop": [Row("losses", "0.5", "")],
    "--same_seed": [Row("losses", "1", "dense tuned-dense")],
    "--limit_all_gathers": [Row("losses", "0", "")],
    "--activation_loading_horizon": [Row("losses", "1", "")],
    "--init_from": [Row("losses", "HOME/wide", " ".join(f"tuned-{name}" for name in FRESH))],
    "--seed": [Row("losses", "1")],
    "--dataset": [Row("losses", "HOME/b.txt")],
    "--dataset_config_name": [Row("losses", "en", "")],  # test_text.py has a hub.
    "--tokenizer": [Row("losses", "HOME/words")],
    "--max_context_width": [Row("losses", "4")],
    "--train_batch_size": [Row("losses", "1")],
    "--global_batch_size": [Row("losses", "4")],
    "--max_steps": [Row("losses", "9")],
    "--lr": [Row("losses", "0.1")],
    "--min_lr": [Row("losses", "0"), Row("losses", "0", "", "--lr_decay_style=constant")],
    "--lr_decay_style": [Row("losses", "linear")],
    "--lr_decay_iters": [Row("losses", "9"), Row("losses", "9", "", "--lr_decay_style=constant --warmup=0")],
    "--warmup": [Row("losses", "0.9")],
    "--plateau": [Row("losses", "0.1", ""), Row("losses", "0.1", ALL, "--lr_decay_style=plateau")],
    "--weight_decay": [Row("losses", "0.9")],
    "--beta1": [Row("losses", "0.5")],
    "--beta2": [Row("losses", "0.5")],
    "--grad_clip": [Row("losses", "0.001")],
    "--sharding_strategy": [Row("plan", "hybrid")],
    "--shard_size": [Row("plan", "2", ""), Row("plan", "2", ALL, "--sharding_strategy=hybrid")],
    "--tp": [Row("plan", "2", "llama tuned-llama")],
    "--sequence_parallel": [Row("plan", None, ""), Row("plan", None, "llama tuned-llama", "--tp=2")],
    "--cp": [Row("plan", "2", "llama mixtral tuned-llama tuned-mixtral")],
    "--ep": [Row("plan", "2", "mixtral tuned-mixtral")],
    "--bf16": [Row("plan", "0")],
    "--activation_checkpointing": [Row("plan", "1")],
    "--offload_activations": [Row("plan", "1")],
    "--cpu_offload": [Row("plan", "1")],
    "--world_size": [Row("plan", "4")],
    "--device_memory": [Row("plan", "1e-6"), Row("plan", "1e-6", "", "--device=cpu")],
    "--fp8": [Row("modules", "emulate", "llama moe tuned-llama tuned-moe")],
    "--compile": [Row("modules", "1")],
    "--plan": of_the_script(None),
    "--prepare": of_the_script(None),
    "--logging_freq": of_the_script("2"),
    "--epochs": of_the_script("1", "--train_batch_size=128"),
    "--validation_freq": of_the_script("2"),
    "--validation_batches": [*of_the_script("1", "--validation_freq=2"), Row("losses", "1", "")],
    "--val_batch_size": [*of_the_script("2", "--validation_freq=2"), Row("losses", "2", "")],
    "--checkpoint_freq": of_the_script("2"),
    "--checkpoint_keep": of_the_script("1", "--checkpoint_freq=2"),
    "--checkpoint_dir": of_the_script("saved", "--checkpoint_freq=4"),
    "--resume_from_checkpoint": of_the_script("HOME/run-0/out/checkpoints", "--max_steps=5 --lr_decay_iters=4"),
    "--keep_best": of_the_script(None, "--validation_freq=2"),
    "--assistant_only_loss": of_the_script(None, "--dataset=HOME/pairs.jsonl"),
    "--export_to": of_the_script("model"),
    "--schedule": of_the_script("1f1b"),
    "--microbatches": of_the_script("3"),
    "--device": of_every_case("cpu"),
    "--output_dir": of_every_case("elsewhere"),
    "--timeout": of_every_case("7"),
    "--inject": of_every_case("nan:rank=0,step=1"),
    "--use_mlflow": of_every_case(None),
    "--tracking_uri": of_every_case("file:here", "--use_mlflow"),
    "--use_wandb": of_every_case(None),
    "--tensorboard_dir": of_every_case("board"),
    "--peak_tflops_per_gpu": of_every_case("3"),
    "--metrics_port": of_every_case("9"),
    "--metrics_textfile": of_every_case("node.prom"),
    "--profile": of_every_case("1"),
    "--profile_ranks": of_every_case("all", "--profile=1"),
}


class ParsedError(Exception):
    pass


@functools.cache
def parser_of(case):
    """The script's own, taken as it is about to parse."""

    def take(parser):
        raise ParsedError(parser)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(ParsedError) as parsed:
        patch.setattr(kit, "parse_case_flags", take)
        runpy.run_path(str({"fsdp": FSDP, "pipeline": PIPELINE}[case]), run_name="__main__")
    return parsed.value.args[0]


def flags_of(case):
    return {action.option_strings[0] for action in parser_of(case).flags().values()} - {"-h"}


def trials():
    """Each flag's case, family and row, with the command lines that lack it and that have it."""
    for case in ("fsdp", "pipeline"):
        for flag in (flag for flag in ROWS if flag in flags_of(case)):
            for row in ROWS[flag]:
                is_for_one = row.observe in ("whole_run", "options") or case == "pipeline"
                for family in ["llama"] if is_for_one else FAMILIES:
                    own = {"fsdp": "", "pipeline": "--schedule=gpipe --max_steps=4"}[case]
                    line = " ".join(f"{FAMILIES[family]} {own} {row.beside}".split())
                    word = flag if row.value is None else f"{flag}={row.value}"
                    yield family, row, [row.observe, case, line], [row.observe, case, f"{line} {word}"]


def test_every_flag_has_a_row():
    assert flags_of("fsdp") | flags_of("pipeline") == ROWS.keys()


def test_every_flag_changes_the_run_or_is_refused():
    home = str(Path.cwd())
    script("tiny.toml", PRESET.replace("HOME", home))
    script("wide.toml", PRESET.replace("HOME", home).replace("hidden_width = 16", "hidden_width = 32"))
    script("a.txt", " ".join(str(number**2) for number in range(500)))
    script("pairs.jsonl", "\n".join(json.dumps({"prompt": str(n), "completion": f" {n**2}"}) for n in range(500)))
    script("b.txt", " ".join(str(number**3) for number in range(500)))
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"</s>": 0, **{str(n): n + 1 for n in range(10)}}, "</s>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Split("", "isolated")
    script("words/tokenizer_config.json", '{"eos_token": "</s>"}')
    words.save("words/tokenizer.json")
    first = ("whole_run", "fsdp", f"{TINY} --checkpoint_freq=4")  # Its folder, run-0, has a checkpoint to resume from.
    questions = list(dict.fromkeys([first, *(tuple(each) for *_, old, new in trials() for each in (old, new))]))
    sources = FRESH | {"wide": "--model=HOME/wide.toml"}
    script("questions.json", json.dumps([sources, questions]).replace("HOME", home))
    Job(1, ROOT / "tests/cases/every_flag.py", before=f"import sys; sys.path[:] = {sys.path!r}").finish()
    answers = dict(zip(questions, json.loads(Path("answers.json").read_text()), strict=True))
    wrong = []
    for family, row, old, new in trials():
        before, after = answers[tuple(old)], answers[tuple(new)]
        found = "refused" if isinstance(after, dict) else "ignored" if after == before else "changes"
        expected = "changes" if family in row.changes.split() else "refused"
        if found != expected or (isinstance(before, dict) and not row.beside):
            wrong.append(f"{new[1]}, {family}: {new[2].split()[-1]} {found}: {str(before)[:150]} -> {str(after)[:150]}")
    assert not wrong, "\n".join(wrong)
