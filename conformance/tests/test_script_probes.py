"""What the probes measure in PyTorch: each finding on a script that has its fault, and none on sound habits."""

import html
import json
from pathlib import Path

import pytest
from watched import assert_finds, audited, in_empty_folder, script  # noqa: F401

from trainspec.cli import main

# Each with the kinds that must have been looked at.
SOUND = {
    "torch_language left prefix smoothing reentrant": "labels padding eos causality mixing",
    "torch_language packed isolated window eos_pads fused frozen": "packing eos token-weights padding",
    "torch_language masked_lm bfloat16": "labels padding",
    "torch_language parts measuring": "labels padding eos causality mixing",
    "torch_policy": "sampler reference loss-term mode",
    "torch_distilling": "loss-term loading saving coverage shuffling validation scaling mode",
    "torch_distilling hooked": "loading saving",
    "torch_distilling alone": "targets learning",
    "torch_distilling written_out": "loss-term",
    "torch_buckets": "coverage schedule untrained",
    "torch_translating translator": "labels padding causality",
    "torch_translating shifting": "labels",
    "torch_translating spans": "padding",
    "torch_translating critic": "untrained",
    "torch_sequences frames": "padding mixing",
    "transformers_trl sft": "labels padding eos causality token-weights loading saving",
    "transformers_trl dpo": "labels eos loss-term preferences",
    "transformers_trl grpo": "sampler loss-term",
}
# Faults that do not hide each other share a run. For each, the start of its finding, and some later words.
FAULTY = {
    "torch_language unshifted": [("labels: Decoder", "the token that it is given")],
    "torch_language twice fused padding_labels": [("labels: ", "after the next"), ("padding: ", "trained on padding")],
    "torch_language eos_pads by_token late_mask two_bos mean_of_means peeking by_hand direct": [
        ("eos: Decoder", "token 2 ends its examples"),
        ("labels: ", "first token after token 3"),
        ("labels: ", "BOS token twice"),
        ("token-weights: ", "unequally"),
        ("causality: ", "sees the tokens"),
    ],
    "torch_language no_eos left unmasked packed fused frozen reentrant": [
        ("eos: ", "is a target in none"),
        ("padding: ", "sees its padding"),
        ("packing: ", "other documents"),
        ("untrained: Decoder.qkv", "used in a checkpoint"),
    ],
    "torch_language inverted bfloat16": [("labels: ", "and not on their end"), ("eos: ", "never learns to stop")],
    "torch_language parts peeking reentrant": [("causality: ", "sees the tokens")],
    "torch_language truncated": [("labels: ", "no trained token")],
    "torch_language viewed": [("softmax: ", "mixes the classes"), ("padding: ", "sees its padding")],
    "torch_policy untempered stale following": [
        ("sampler: ", "1.4 times the temperature"),
        ("sampler: ", "keeps its first weights"),
        ("reference: ", "24 sets of weights"),
    ],
    "torch_policy dropout": [("sampler: ", "other probabilities")],
    "torch_policy preferences aliased": [("loss-term: the loss", "is 0.6931 in all")],
    "torch_distilling teacher_twice detached rounded prefixed short same_order stale_average saves_first": [
        ("loss-term: ", "always zero"),
        ("loss-term: ", "lost its gradient"),
        ("loss-term: ", "though its value changes"),
        ("loading: Net", "calls body.0.weight module.body.0.weight"),
        ("coverage: ", "holds 256 examples"),
        ("shuffling: ", "the same order"),
        ("validation: ", "in place of the trained model"),
        ("saving: Net", "from before training"),
    ],
    "torch_distilling noisy_teacher reset scaled_twice aliased class_weights unregistered dropped_tail": [
        ("mode: ", "is not trained, yet runs in training mode"),
        ("loading: ", "overwritten"),
        ("scaling: ", "255 twice"),
        ("loading: ", "its own memory"),
        ("coverage: ", "first 4 of 256"),
        ("saving: ", "other outputs"),
        ("validation: ", "last 8 of 104"),
    ],
    "torch_distilling own_teacher headless": [("loss-term: ", "with itself"), ("saving: ", "head.weight")],
    "torch_distilling alone sorted unpaired": [("shuffling: ", "a single class"), ("targets: ", "another target")],
    "torch_buckets counts_examples forgotten each_epoch": [
        ("coverage: ", "a length of 96, but gives 12"),
        ("untrained: Net.decoder", "never added"),
        ("schedule: ", "0 in its first 12 steps"),
    ],
    "torch_buckets zero": [("untrained: the loss", "gradient of zero in all")],
    "torch_translating translator unshifted unmasked": [("labels: ", "that it is given"), ("padding: ", "sees its")],
    "torch_sequences frames unpacked": [("padding: ", "sees its padding")],
    "torch_sequences first_token": [("padding: ", "does not depend on the last")],
    "transformers_trl sft prefixed": [("loading: ", "_orig_mod.")],
    "transformers_trl grpo untempered": [("sampler: ", "0.58 times the temperature")],
}


@pytest.mark.parametrize("line", SOUND)
def test_sound_script_passes_the_checks_that_apply(line):
    report = audited(line)
    passed = {one.kind for one in report.checks if one.outcome == "passed"}
    assert not report.findings and passed >= set(SOUND[line].split()), str(report)


@pytest.mark.parametrize("line", FAULTY)
def test_faults_are_found_and_nothing_else(line):
    assert_finds(audited(line), FAULTY[line])


def test_what_may_be_meant_is_a_note():
    report = audited("torch_buckets break discarded")
    assert not report.findings
    assert all(words in " ".join(report.notes) for words in ("only the first 8", "Is an augmentation lost?"))


def test_trained_text_and_outcomes_through_each_interface(capsys):
    assert main(["audit", script("torch_language").target, "--json", "out.json", "--html", "out.html"]) == 0
    printed, page, outcome = (
        capsys.readouterr().out,
        Path("out.html").read_text(),
        json.loads(Path("out.json").read_text()),
    )
    (text,) = outcome["trained_text"]
    prompt, answer = text["shown"][0]
    assert not prompt["is_trained"] and answer["is_trained"] and answer["text"].endswith("</s>")
    assert prompt["text"].removeprefix("<s>").split()[:-1] == answer["text"].removesuffix("</s>").split()[::-1]
    # A prompt has one token more than its answer.
    assert text["tokens"] == 2 * text["trained"] + text["examples"] and text["truncated"] == 0
    assert f"\\n<b>=\\x1b[[{answer['text']}]]" in printed and "\x1b" not in printed
    assert "&lt;/s&gt;</mark>" in page and "<b>" not in page
    absent = [one for one in outcome["checks"] if one["outcome"] == "not applicable"]
    assert all(one["reason"] in html.unescape(page) and one["reason"] in " ".join(printed.split()) for one in absent)
    assert f"No findings in {len(outcome['checks']) - len(absent)} checks; {len(absent)} more did not apply." in printed
