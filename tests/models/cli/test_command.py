"""The real command, in subprocesses."""

import contextlib
import fcntl
import json
import os
import pty
import re
import select
import shutil
import signal
import socket
import struct
import subprocess
import sys
import termios
import time
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.checkpoints import REAL_MODEL, small_model

SCRIPT = str(Path(__file__).parents[3] / "scripts" / "generate.py")
QUESTIONS = ["What is the capital of France?", "Count from one to ten, in words [bold]please[/bold]."]
NEXT_TURN = r"tokens/s\r\n> $"


def command(*arguments, status=0, launcher=(), **options):
    result = subprocess.run(
        [sys.executable, *launcher, SCRIPT, *map(str, arguments)], capture_output=True, timeout=400, **options
    )
    assert result.returncode == status, result.stderr.decode()
    return result.stdout.decode(), result.stderr.decode()


class Terminal(NamedTuple):
    process: subprocess.Popen
    keyboard: int

    def read_until(self, pattern):
        text, deadline = b"", time.monotonic() + 120
        while not re.search(pattern, text.decode(errors="replace"), re.DOTALL):
            assert time.monotonic() < deadline and self.process.poll() is None, text
            if select.select([self.keyboard], [], [], 1)[0]:
                text += os.read(self.keyboard, 4096)
        return text.decode(errors="replace")

    def say(self, line, until=NEXT_TURN):
        os.write(self.keyboard, line.encode() + b"\n")
        return self.read_until(until)


@contextlib.contextmanager
def on_a_terminal(*arguments):
    keyboard, screen = pty.openpty()
    fcntl.ioctl(screen, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    process = subprocess.Popen(
        [sys.executable, SCRIPT, *map(str, arguments)],
        stdin=screen,
        stdout=screen,
        stderr=screen,
        env={**os.environ, "TERM": "xterm"},
    )
    try:
        yield Terminal(process, keyboard)
    finally:
        process.kill()
        process.wait()
        os.close(keyboard)
        os.close(screen)


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(REAL_MODEL)


@pytest.fixture(scope="module")
def peer_answer(tokenizer):
    model = AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.float32)

    def answer(*turns, system=None, tokens=16):
        messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]
        opening = [{"role": "system", "content": system}] if system else []
        ids = tokenizer.apply_chat_template(
            opening + messages, add_generation_prompt=True, return_tensors="pt"
        )
        new = model.generate(**ids, max_new_tokens=tokens, do_sample=False)[0, ids["input_ids"].shape[1] :]
        return tokenizer.decode(new, skip_special_tokens=True)

    return answer


@pytest.fixture(scope="module")
def small(tmp_path_factory, tokenizer):
    """A random model with the real tokenizer and a context of 128."""
    folder = tmp_path_factory.mktemp("small")
    small_model("qwen3", vocab_size=len(tokenizer)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def test_answers_standard_input_on_stdout_alone(peer_answer):
    out, err = command(
        "--max-new-tokens", 16, "--threads", 1, input=b"\xef\xbb\xbf" + QUESTIONS[0].encode() + b"\r\n"
    )
    assert out == peer_answer(QUESTIONS[0]) + "\n"
    assert re.fullmatch(r"\d+ prompt tokens at [\d.]+ tokens/s, \d+ new tokens at [\d.]+ tokens/s\n", err)


def test_each_row_of_a_file_equals_its_solo_run(peer_answer, tmp_path):
    prompts = [*QUESTIONS, "Say 你好\u2028twice"]
    (tmp_path / "prompts").write_bytes("\ufeff{}\r\n\r\n  \n{}\r{}".format(*prompts).encode())
    flags = "--batch-size", 2, "--json", "--max-new-tokens", 16, "--system", "Be brief."
    out, _ = command("--prompt-file", tmp_path / "prompts", *flags)
    records = [json.loads(line) for line in out.splitlines()]
    assert [(record["prompt"], record["text"]) for record in records] == [
        (p, peer_answer(p, system="Be brief.")) for p in prompts
    ]
    assert [record["finish_reason"] for record in records[:2]] == ["stop", "length"]
    assert (
        records[1]["new_tokens"] == 16
        and records[0]["prompt_tokens"] > 10
        and records[0]["prefill_seconds"] > 0
    )


def test_each_conversation_equals_its_solo_run(in_process, peer_answer, tmp_path):
    chats = [["My name is Ada.", "Hello, Ada!", "What is my name?"], QUESTIONS[:1]]
    turns = ([{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(c)] for c in chats)
    (tmp_path / "chats").write_text("".join(json.dumps({"messages": own}) + "\n" for own in turns))
    out, _ = in_process("--messages", tmp_path / "chats", "--max-new-tokens", 6)
    assert out == "\n\n".join(peer_answer(*chat, tokens=6) for chat in chats) + "\n"


def test_stop_text(in_process, peer_answer):
    out, _ = in_process(
        "--prompt", QUESTIONS[0], "--prompt", QUESTIONS[1], "--max-new-tokens", 16, "--stop", "l of F"
    )
    assert out == "\n\n".join(peer_answer(question).split("l of F")[0] for question in QUESTIONS) + "\n"


def test_check_and_explain():
    _, err = command("--prompt", "A rope is", "--raw", "--max-new-tokens", 8, "--check", "--explain")
    assert "all 8 tokens equal those of transformers" in err
    assert float(re.search(r"largest logit difference: (\S+)", err)[1]) < 1e-3
    assert all(err.count(f"uses native {kind}") == 2 for kind in ("rotary", "attention", "linear"))
    assert "cache: 0.5 MiB for one row of 11 tokens" in err  # 30 layers * 2 * 3 heads * 64 * 4 bytes a token


def test_check_fails_on_a_mismatch(in_process, small, monkeypatch):
    arguments = "--model", small, "--prompt", "A rope is", "--max-new-tokens", 9, "--check"
    in_process(*arguments, "--rope-scaling", '{"rope_type": "yarn", "factor": 2}', "--backend", "reference")
    monkeypatch.setattr("layers.blocks.configs.LayerConfig.window", lambda layer: 2)
    assert "first different token" in in_process(*arguments, status=1).err


def test_sampling_is_seeded_and_row_by_row(in_process, small):
    sampling = "--temperature=0.9", "--top-k=50", "--top-p=0.9", "--repetition-penalty=1.2"
    flags = "--model", small, "--max-new-tokens", 9, "--json", *sampling

    def texts(*arguments):
        return [json.loads(line)["text"] for line in in_process(*flags, *arguments).out.splitlines()]

    solo = texts("--prompt", "b", "--seed", 1)
    assert (
        texts("--prompt", "a longer one", "--prompt", "b", "--seed", 1)[1:]
        == solo
        != texts("--prompt", "b", "--seed", 2)
    )


def test_context_limit_and_the_ways_past_it(in_process, small):
    long = "--model", small, "--raw", "--json", "--prompt", " rope" * 200, "--max-new-tokens", 4
    assert re.search("200 tokens.* 128.* --rope-scaling.* --window", in_process(*long, status=1).err)
    for way in (("--window", 16), ("--rope-scaling", '{"type": "yarn", "factor": 2}')):
        assert json.loads(in_process(*long, *way).out)["new_tokens"] == 4
    record = json.loads(in_process("--model", small, "--raw", "--json", "--prompt", " rope" * 120).out)
    assert (record["new_tokens"], record["finish_reason"]) == (9, "length")


def test_a_streamed_answer_is_not_held_in_memory(in_process, small, monkeypatch):
    flags = "--model", small, "--prompt", "Go on", "--window", 8, "--max-new-tokens", 200
    whole, answers = json.loads(in_process(*flags, "--json").out), []
    monkeypatch.setattr("models.cli.run.note_if_cut", lambda engine, answer: answers.append(answer))
    assert in_process(*flags).out == whole["text"] + "\n"
    assert [(answer.new_tokens, answer.tokens, answer.text) for answer in answers] == [(200, [], "")]


def test_the_model_flags_take_effect(in_process, peer_answer):
    flags = "--rotary", "torchair", "--dtype", "float32", "--revision", "main", "--explain"
    out, err = in_process("--prompt", QUESTIONS[0], "--max-new-tokens", 16, *flags)
    assert out == peer_answer(QUESTIONS[0]) + "\n"
    assert "TorchairRotaryEmbedding" in err and "torch.float32 weights" in err


def test_compile_and_two_ranks_give_the_same_text(in_process, small):
    sampling = "--temperature", 1, "--seed", 3
    flags = "--model", small, "--prompt", "A rope", "--max-new-tokens", 20, "--window", 8, *sampling
    expected = in_process(*flags).out
    assert command(*flags, "--compile")[0] == expected
    flags += "--draft", "lookup"
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    torchrun = (
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    )
    out, err = command(*flags, launcher=torchrun, env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"})
    assert (out, err.count("prompt tokens")) == (expected, 1)


def test_chat_keeps_its_cache_and_survives_ctrl_c(peer_answer):
    with on_a_terminal("--chat", "--max-new-tokens", 4000) as terminal:
        terminal.read_until("> $")
        first = peer_answer(QUESTIONS[0])
        assert f"\n{first}\r\n0 tokens from the cache" in terminal.say(QUESTIONS[0])
        second = terminal.say("And of Ita?\x1b[Dly")  # the Left key
        assert peer_answer(QUESTIONS[0], first, "And of Italy?") in second
        assert int(re.search(r"(\d+) tokens from the cache", second)[1]) > 40
        assert "And of Italy?\r\n" in terminal.say("\x1b[A")  # the Up key
        terminal.say("Write a very long story about a dragon.", until=r"dragon\.\r\n.{20}")
        terminal.process.send_signal(signal.SIGINT)
        assert int(re.search(r"(\d+) new tokens", terminal.read_until(NEXT_TURN))[1]) < 100
        assert "Madrid" in terminal.say("What is the capital of Spain?")
        os.write(terminal.keyboard, b"\x04")
        assert terminal.process.wait(60) == 0


def test_a_long_turn_shows_progress_and_ctrl_c_drops_it(peer_answer):
    with on_a_terminal("--chat", "--max-new-tokens", 16) as terminal:
        terminal.read_until("> $")
        terminal.say("7" * 4000, until=r"0/40\d\d ")  # a token per digit
        terminal.process.send_signal(signal.SIGINT)
        terminal.read_until(r"this turn is dropped\r\n> $")
        assert f"\n{peer_answer(QUESTIONS[0])}\r\n" in terminal.say(QUESTIONS[0])


def test_a_closed_pipe_ends_it_quietly(small):
    endless = "--window=8", "--max-new-tokens=1000000"
    arguments = [sys.executable, SCRIPT, "--model", small, "--prompt", "Go on", *endless]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.read(5)
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_help_imports_no_torch():
    out, err = command("--help", launcher=("-X", "importtime"))
    assert "--keep-first" in out
    assert "torch" not in err and "transformers" not in err


def test_no_network():
    out, err = command(
        "--model",
        "nobody/no-such-model",
        "--prompt",
        "x",
        status=1,
        env={**os.environ, "HF_HUB_OFFLINE": "1"},
    )
    assert out == ""
    assert re.fullmatch(
        r"error: 'nobody/no-such-model' is not a folder, and fetching it from the Hub failed: .*\n", err
    )


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--top-p", "2"], 2, "--top-p: expected a number above 0 and at most 1, got '2'"),
        (["--min-p", "2"], 2, "--min-p: expected a number from 0 to 1, got '2'"),
        (["--raw", "--chat-template", "x"], 2, "--raw cannot be used with --chat-template:"),
        (["--rope-scaling", "{yarn}"], 2, "expected a JSON object"),
        (["--raw", "--system", "x"], 2, "--raw cannot be used with --system"),
        (["--check", "--window", "8"], 2, "--check cannot be used with --window"),
        (["--check", "--sample"], 2, "--check cannot be used with --sample"),
        (["--raw", "--chat-template-kwargs", "{}"], 2, "--raw cannot be used with --chat-template-kwargs"),
        (["--chat-template-kwargs", '{"tokenize": true}'], 1, "cannot set tokenize"),
        (["--file", "-", "--file", "-"], 2, "give it once"),
        (["--file", "no such file"], 1, "no such file"),
        (["--device", "cuda:99"], 1, "'cuda:99' is not available"),
        (["--device", "npu:99"], 1, "'npu:99' is not available"),
        (["--model", "./not/a/model name"], 1, "is not a folder"),
        (["--model", Path(SCRIPT).parent], 1, "no config.json"),
        (["--rope-scaling", '{"type": "spiral"}'], 1, "got 'spiral'"),
        (["--revision", "main"], 1, "is a folder"),
        (["--prompt", ""], 2, "--prompt: expected some text"),
        (["--system", "\udcff"], 2, "--system: expected text in UTF-8"),
        (["--rope-scaling", '{"type": "yarn"}'], 1, "needs 'factor'"),
        (["--rope-scaling", '{"full_attention": {"type": "yarn"}}'], 1, "got 'full_attention'"),
        (["--window", "1000", "--prompt", " rope" * 200], 1, "context of 128"),
    ],
)
def test_a_mistake_gets_one_line(in_process, small, arguments, status, message):
    out, err = in_process("--model", small, "--prompt", "x", *arguments, status=status)
    assert (out, err.count("\n")) == ("", 1)
    assert message in err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("café".encode("cp1252"), "not UTF-8"),
        ("a".encode("utf-16"), "not UTF-8"),
        ("a".encode("utf-16-le"), "UTF-16"),
        (b" \n", "no prompt"),
    ],
)
def test_an_unreadable_prompt_file(in_process, tmp_path, content, message):
    (tmp_path / "prompts").write_bytes(content)
    assert message in in_process("--prompt-file", tmp_path / "prompts", status=1).err


def test_a_folder_without_a_tokenizer(in_process, small, tmp_path):
    folder = shutil.copytree(small, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    assert "tokenizer" in in_process("--model", folder, "--prompt", "x", status=1).err
