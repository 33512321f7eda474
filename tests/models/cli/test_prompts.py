"""What the command sends to a model and shows of its answer, on tiny models with a token for each byte."""

import io
import itertools
import json
import os
import shutil
import sys
import threading
import tracemalloc

import pytest
import torch
from transformers import AutoModelForCausalLM

from models.cli.answers import Answering
from models.cli.arguments import parse_arguments
from models.cli.engine import Engine
from models.cli.output import Stdout
from models.cli.prompts import MOST_CHARACTERS, Prompt, Prompts
from models.generation.scheduler import Scheduler
from tests.support.adapters import QUERY, adapt
from tests.support.checkpoints import small_model
from tests.support.command import (
    TEMPLATE,
    pipe,  # noqa: F401
    random_model,  # noqa: F401
    sent,  # noqa: F401
    tokenizer,  # noqa: F401
)
from tests.support.folders import edit_json

THINKING = ["<assistant>", "[THINK]", "4", "1", "[/THINK]", "7", "<end>"]


@pytest.fixture(scope="module")
def scripted(tmp_path_factory, tokenizer):
    """It follows each token of a chain with the next, as its layer adds nothing to a one-hot embedding."""
    size, folder = len(tokenizer), tmp_path_factory.mktemp("scripted")
    model = small_model("qwen3", vocab_size=size, hidden_size=size, num_hidden_layers=1).requires_grad_(False)
    for name, weight in model.named_parameters():
        weight.fill_("norm" in name)
    model.model.embed_tokens.weight.copy_(torch.eye(size))
    for chain in (THINKING, ["?", "O", "K", "<|im_end|>", "j", "<end>"], ["a", "a"]):
        for token, following in itertools.pairwise(tokenizer.convert_tokens_to_ids(chain)):
            model.lm_head.weight[following, token] = 1
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def run(in_process, scripted):
    return lambda *arguments, **options: in_process("--model", scripted, *arguments, **options)


def warnings(err):
    return [line for line in err.splitlines() if line.startswith("warning: ")]


def test_a_stop_text_may_be_a_special_token(run):
    record = json.loads(run("--raw", "--prompt", "?", "--json", "--stop", "<|im_end|>").out)
    assert (record["text"], record["finish_reason"], record["new_tokens"]) == ("OK", "stop", 3)
    assert run("--raw", "--prompt", "?").out == "OK<|im_end|>j\n"


def test_reasoning_tags_are_printed_and_can_be_switched_off(run):
    out, err = run("--prompt", "x")
    assert (out, warnings(err)) == ("[THINK]41[/THINK]7\n", [])
    out, err = run("--prompt", "x", "--chat-template-kwargs", '{"enable_thinking": false}')
    assert (out, warnings(err)) == ("7\n", [])


def test_a_chat_keeps_the_tokens_that_the_model_wrote(run, sent, pipe, tokenizer, tmp_path):
    (tmp_path / "notes").write_text("notes")
    pipe(b"\xef\xbb\xbfx\r\n\r\n<user>\r\n")
    out, err = run("--chat", "--file", tmp_path / "notes")
    first = tokenizer.encode("<user>notes\n\nx<end>" + "".join(THINKING))
    second = ["<end>", "<user>", *"<user>", "<end>", "<assistant>"]
    assert out == "[THINK]41[/THINK]7\n" * 2
    assert sent == [first[:-6], tokenizer.convert_tokens_to_ids(second)]
    assert f"{len(first) - 1} tokens from the cache" in err


@pytest.mark.parametrize(
    ("template", "flags", "warning"),
    [
        (
            TEMPLATE.replace("messages", "messages if m.role != 'system'"),
            ["--system", "s"],
            "leaves out the system message",
        ),
        (TEMPLATE.replace("m.content", "m.text"), [], "leaves out the user message"),
        (TEMPLATE.replace("endfor %}<assistant>", "endfor %}"), [], "opens no turn"),
        ("<eos><eos>" + TEMPLATE, [], "writes <eos> twice"),
        (TEMPLATE.replace("<end>", "<|im_end|>"), [], "try --stop '<|im_end|>'"),
        (TEMPLATE, ["--chat-template-kwargs", '{"thinking": false}'], "does not use thinking"),
        (TEMPLATE, ["--chat-template-kwargs", '{"enable_thinking": "false"}'], "without quotes"),
        (TEMPLATE, ["--prompt", "<user>", "--prompt", "<end>"], "stays text"),
        (TEMPLATE, ["--raw", "--prompt", "<eos><eos>a"], "<eos> twice"),
        (TEMPLATE, ["--top-p", "0.5"], "no effect without --temperature"),
        (TEMPLATE, ["--sample"], "no sampling settings"),
    ],
)
def test_an_accident_gets_one_warning(in_process, scripted, tmp_path, template, flags, warning):
    folder = shutil.copytree(scripted, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(template)
    edit_json(folder / "tokenizer_config.json", bos_token="<eos>")
    out, err = in_process("--model", folder, "--prompt", "x", "--max-new-tokens", 7, *flags)
    (found,) = [line for line in warnings(err) if "was cut" not in line]
    assert warning in found and "warning" not in out


def test_a_cut_answer_is_noted_once(run):
    out, err = run("--raw", "--prompt", "a", "--prompt", "a", "--batch-size", 1, "--max-new-tokens", 3)
    assert (out, warnings(err)) == ("aaa\n\naaa\n", ["warning: an answer was cut at --max-new-tokens 3"])
    out, err = run("--raw", "--prompt", "a" * 127)
    assert out == "aa\n" and "end of the model's context" in warnings(err)[0]


def test_files_go_before_each_prompt(run, sent, pipe, tokenizer, tmp_path):
    (tmp_path / "notes").write_bytes("\ufeffcafé\r\ntwo\r\n".encode())
    pipe(b"piped\n")
    out, err = run("--file", tmp_path / "notes", "--file", "-", "--prompt", "x", "--prompt", "y", "--json")
    assert [tokenizer.decode(row) for row in sent] == [
        f"<user>café\ntwo\n\npiped\n\n{prompt}<end><assistant>" for prompt in "xy"
    ]
    assert [json.loads(line)["prompt"] for line in out.splitlines()] == ["x", "y"] and not warnings(err)
    pipe(b" \n")
    assert "standard input holds no text" in run("--file", "-", "--prompt", "x", status=1).err
    assert "with --prompt" in run("--file", "-", status=2).err


@pytest.mark.parametrize("data", [b"notes", b""])
def test_unread_standard_input_is_noted_and_left(run, pipe, monkeypatch, tmp_path, data):
    (tmp_path / "notes").write_bytes(data)
    pipe(data)
    with (tmp_path / "notes").open() as file:
        for stdin in (sys.stdin, file):
            monkeypatch.setattr(sys, "stdin", stdin)
            out, err = run("--prompt", "x")
            assert (out, "--file -" in err, stdin.read()) == (
                "[THINK]41[/THINK]7\n",
                bool(data),
                data.decode(),
            )


def test_sample_takes_the_settings_of_the_checkpoint(in_process, random_model):
    def text(*flags):
        return in_process(
            "--model", random_model, "--prompt", "x", "--seed", 1, "--max-new-tokens", 20, *flags
        )

    settings = random_model / "generation_config.json"
    edit_json(settings, do_sample=True, temperature=0.6, top_k=20, top_p=0.9, repetition_penalty=1.5)
    edit_json(settings, min_p=0.4, typical_p=0.5)
    others = "--top-p", 0.9, "--repetition-penalty", 1.5, "--min-p", 0.4
    out, err = text("--sample")
    assert out == text("--temperature", 0.6, "--top-k", 20, *others).out != text().out
    assert "leaves out the checkpoint's typical_p\n" in err
    assert text("--sample", "--min-p", 0).out != out
    edit_json(settings, top_k=0)
    assert text("--sample", "--temperature", 3).out == text("--temperature", 3, *others).out != out
    edit_json(settings, temperature="warm")
    err = in_process("--model", random_model, "--prompt", "x", "--sample", status=1).err
    assert "temperature in generation_config.json" in err


def test_an_adapter_alone_uses_the_tokenizer_of_its_base(in_process, random_model, tokenizer, tmp_path):
    peer = small_model("qwen3", vocab_size=len(tokenizer))
    adapt(peer, tmp_path / "adapter", {QUERY: (4, 3)}, base_model_name_or_path=str(random_model))
    expected = peer.generate(torch.tensor([tokenizer.encode("rope")]), max_new_tokens=8, do_sample=False)
    out, _ = in_process("--model", tmp_path / "adapter", "--raw", "--prompt", "rope", "--max-new-tokens", 8)
    assert out == tokenizer.decode(expected[0, 4:]) + "\n"


def test_the_cache_dtype_reaches_the_model(scripted):
    engine = Engine(parse_arguments(["--model", str(scripted), "--cache-dtype", "float16"]))
    engine.read_weights()
    assert engine.model.cache_dtype == torch.float16


def test_an_overflow_is_one_line(in_process, tokenizer, tmp_path):
    model = small_model("qwen3", vocab_size=len(tokenizer)).requires_grad_(False)
    model.model.layers[0].mlp.down_proj.weight *= 1e5
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    out, err = in_process("--model", tmp_path, "--prompt", "x", "--dtype", "float16", status=1)
    assert (out, err.count("\n")) == ("", 1) and "try a dtype of bfloat16 or float32" in err


def test_the_repetition_penalty_of_a_chat_counts_the_whole_conversation(in_process, random_model, sent, pipe):
    peer, answers = AutoModelForCausalLM.from_pretrained(random_model), []
    pipe(b"ab\ncd\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("models.cli.chat.note_if_cut", lambda engine, answer: answers.append(answer.tokens))
        patch.setattr(Answering, "run", noting_prompts(Answering.run, prompts := []))
        in_process("--model", random_model, "--chat", "--repetition-penalty", 3, "--max-new-tokens", 25)
    assert len(sent[1]) < len(prompts[1])  # the cache was used
    for prompt, ours in zip(prompts, answers, strict=True):
        ids = torch.tensor([prompt])
        theirs = peer.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=len(ours), repetition_penalty=3.0
        )
        assert ours == theirs[0, len(prompt) :].tolist()


def noting_prompts(run, prompts):
    return lambda self, given, *others: prompts.append(list(given[0])) or run(self, given, *others)


def test_a_line_takes_the_place_of_one_that_ended_and_answers_stay_in_order(run, tmp_path, monkeypatch):
    (tmp_path / "prompts").write_text("a\n?\nO\n?\n")
    finished, finish = [], Scheduler.finish
    monkeypatch.setattr(
        Scheduler, "finish", lambda self, number: finished.append(number) or finish(self, number)
    )
    flags = "--raw", "--stop", "K", "--batch-size", 2, "--max-new-tokens", 9
    assert run(*flags, "--prompt-file", tmp_path / "prompts").out == "aaaaaaaaa\n\nO\n\n\n\nO\n"
    assert finished[:4] == [1, 2, 3, 0]


def test_endless_input_is_refused_by_its_limit(in_process, monkeypatch):
    class Endless(io.RawIOBase):
        def readable(self):
            return True

        def readinto(self, buffer):
            buffer[:] = b"a" * len(buffer)
            return len(buffer)

    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(Endless())))
    assert f"limit of {MOST_CHARACTERS:,} characters" in in_process("--model", "/", status=1).err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"caf\xe9", "is not UTF-8 text: it has the stray byte 0xe9"),
        (b"a" * 126, "has 129 tokens"),
        (b"a" * 10**6, "has over 32,"),  # and the rest is never encoded
        (b"a" * 10**7, "is longer than the limit"),
    ],
    ids=["bytes", "context", "far past the context", "limit"],
)
def test_a_bad_line_is_refused_before_any_answer(run, tmp_path, line, message):
    (tmp_path / "prompts").write_bytes(b"x\n\n" * 10 + line)
    out, err = run("--prompt-file", tmp_path / "prompts", status=1)
    assert out == "" and f"line 21 of {tmp_path / 'prompts'} {message}" in err


def test_the_lines_of_a_pipe_are_answered_as_they_are_read(run):
    reading, writing = os.pipe()
    os.write(writing, b"?\n?\n\xff\n")
    out, err = run("--raw", "--stop", "K", "--prompt-file", f"/dev/fd/{reading}", "--batch-size", 2, status=1)
    os.close(reading)
    os.close(writing)
    assert out == "O\n\nO\n" and "line 3 of" in err


@pytest.mark.parametrize("flags", [(), ("--compile",), ("--batch-size", 10**9)])
def test_a_client_gets_each_answer_before_it_writes_again(run, monkeypatch, flags):
    monkeypatch.setattr("models.generation.compilation.compiler_options", lambda device: {"backend": "eager"})
    (reading, writing), answers, written = os.pipe(), [], threading.Semaphore(0)
    monkeypatch.setattr(Stdout, "write", lambda self, text: answers.append(text) or written.release())
    waits = []

    def client():
        # A blank line and half a line are no reason to wait, and a later line may be much longer.
        for data in (b"?\n\n", b"?\r\na", b"a" * 90 + b"?\r"):
            os.write(writing, data)
            waits.append(written.acquire(timeout=30))  # which only a deadlock takes
        os.close(writing)

    thread = threading.Thread(target=client)
    thread.start()
    run("--raw", "--stop", "K", "--max-new-tokens", 4, "--prompt-file", f"/dev/fd/{reading}", *flags)
    thread.join()
    os.close(reading)
    assert (waits, answers) == ([True] * 3, ["O\n", "\nO\n", "\nO\n"])


def test_a_line_that_arrives_later_joins_the_running_ones(scripted):
    reading, writing = os.pipe()
    flags = [
        "--model",
        str(scripted),
        "--raw",
        "--max-new-tokens",
        "9",
        "--prompt-file",
        f"/dev/fd/{reading}",
    ]
    arguments, shown, fed = parse_arguments(flags), [], []
    engine, prompts = Engine(arguments), Prompts(arguments)
    engine.read_weights()
    engine.model.register_forward_pre_hook(lambda module, inputs: fed.append(inputs[0].numel()))

    def show(piece):
        shown.append(piece)
        if len(shown) == 3:
            os.write(writing, b"aa\n")
            os.close(writing)

    os.write(writing, b"a\n")
    tokens = map(engine.encoder.encode, prompts)
    answers = Answering(engine, show, lambda: False).run(tokens, 8, 0, ready=prompts.is_ready)
    assert [answer.text for answer in answers] == ["a" * 9] * 2
    assert fed == [1] * 3 + [3] + [2] * 5 + [1] * 3
    os.close(reading)


@pytest.mark.parametrize("block", [1, 2, 3, 8192])
def test_lines_are_those_of_a_text_file_however_the_bytes_arrive(tmp_path, monkeypatch, block):
    monkeypatch.setattr("models.cli.prompts._LINES_BLOCK", block)
    (path := tmp_path / "prompts").write_bytes("\ufeffcafé\r\n\r\n绳\r \n\rone\x0ctwo\n\nlast".encode())
    lines = enumerate(path.read_text("utf-8-sig").split("\n"), 1)
    expected = [Prompt(line, f"line {number} of {path}") for number, line in lines if line.strip()]
    assert list(Prompts(parse_arguments(["--prompt-file", str(path)]))) == expected


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_prompt_file_is_never_held_whole(tmp_path):
    (tmp_path / "prompts").write_text(("a" * 999 + "\n") * 3000)
    arguments, lengths = parse_arguments(["--prompt-file", str(tmp_path / "prompts")]), set()
    assert peak_bytes(lambda: lengths.update(len(prompt.text) for prompt in Prompts(arguments))) < 100_000
    assert lengths == {999}


def test_a_long_prompt_under_a_window_is_held_compactly(random_model, monkeypatch):
    flags = ["--model", str(random_model), "--raw", "--window", "16"]
    monkeypatch.setattr("models.cli.chunked_encode.PIECE", 2048)
    encoder, text = Engine(parse_arguments(flags)).encoder, "rope " * 30_000
    # 4 bytes a token, where a list has 8.
    assert peak_bytes(lambda: encoder.encode(Prompt(text))) < 7 * len(text)
