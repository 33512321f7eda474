"""`--messages`, chat templates, the commands of a chat, and what is refused before the weights are read."""

import json
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import PreTrainedTokenizerFast

from models.cli.chat_template import ChatTemplate
from models.cli.messages import Message, parse_conversation
from models.families import FAMILIES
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

START, END = "<\uff5cbegin\u2581of\u2581sentence\uff5c>", "<\uff5cend\u2581of\u2581sentence\uff5c>"
USER, ASSISTANT = "<\uff5cUser\uff5c>", "<\uff5cAssistant\uff5c>"
ROLES = {"s": "system", "u": "user", "a": "assistant"}


def turns(*texts):
    """The first letter of each text gives its role."""
    return [{"role": ROLES[text[0]], "content": text} for text in texts]


def line(*texts, **others):
    return json.dumps({"messages": turns(*texts), **others})


@pytest.fixture
def write(tmp_path):
    def write(text, name="input"):
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return write


@pytest.fixture
def run(in_process, random_model):
    return lambda *flags, **options: in_process(
        "--model", random_model, "--max-new-tokens", 4, *flags, **options
    )


def test_each_line_is_one_conversation(run, write, sent, tokenizer):
    parts = {"role": "user", "content": [{"type": "text", "text": x} for x in "xy"], "tool_calls": None}
    lines = line("s1", "u2", "a3", "u4", id=7), "", line("u1", "a2", "u3"), json.dumps({"messages": [parts]})
    flags = "--system", "s0", "--file", write("notes", "notes"), "--batch-size", 2, "--json"
    out, err = run("--messages", write("\ufeff" + "\r\n".join(lines)), *flags)
    assert sent == [
        tokenizer.encode(f"<system>{system}<end><user>notes\n\n{rest}<end><assistant>")
        for system, rest in [
            ("s1", "u2<end><assistant>a3<end><user>u4"),
            ("s0", "u1<end><assistant>a2<end><user>u3"),
            ("s0", "x\ny"),
        ]
    ]
    records = [json.loads(each) for each in out.splitlines()]
    assert [record["prompt"] for record in records] == ["u4", "u3", "x\ny"]
    assert records[1]["messages"] == turns("u1", "a2", "u3")
    assert err.count("does not read the key") == 1 and "'id'" in err


@given(texts=st.lists(st.lists(st.sampled_from(["<end>", "<user>", "_", "7", "<"])), min_size=3, max_size=3))
def test_the_text_of_every_role_stays_text(tokenizer, texts):
    messages = [
        Message(role, "".join(t)) for role, t in zip(("system", "assistant", "user"), texts, strict=True)
    ]
    expected = [name for each in messages for name in (f"<{each.role}>", *each.content, "<end>")]
    tokens = [token for piece in ChatTemplate(tokenizer, {}).encode(messages) for token in piece]
    assert tokenizer.convert_ids_to_tokens(tokens) == [*expected, "<assistant>"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Hello", r"line 9 is not JSON \(Expecting value: column 1\)"),
        ("[" * 10**5, "line 9 cannot be read as JSON"),
        ('{"conversations": []}', 'line 9 has no list of "messages", but {"conversations"'),
        (json.dumps(turns("u")), 'line 9 has no list of "messages"'),
        (line(), 'line 9 has no list of "messages"'),
        ('{"messages": ["Hello"]}', 'message 1 in line 9 must have the "role" .* got "Hello"'),
        (line("u", "a").replace("assistant", "tool"), 'message 2 in line 9 .* got {"role": "tool"'),
        (line("u").replace('"u"', "null"), "message 1 in line 9 must have text .* got null"),
        (line("u").replace('"u"', '[{"type": "image"}]'), 'must have text .* got {"type": "image"}'),
        (line("u\ud83d"), r'message 1 in line 9 has "\\ud83d", which is only half'),
        (line("u").replace('"u"', '" "'), "last message in line 9 is blank"),
        (line("u", "a"), "line 9 ends with the assistant's message"),
        (line("u", tools=[{"type": "function"}]), 'line 9 has "tools"'),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_line_is_named(text, message):
    with pytest.raises(ValueError, match=message):
        parse_conversation(text, "line 9")


def test_json_that_is_no_conversation_is_a_prompt(run, write, pipe):
    lines = ['{"messages": 3}', '["messages"]', 'Explain {"messages": []}']
    out, _ = run("--prompt-file", write("\n".join(lines)), "--json")
    assert [json.loads(each)["prompt"] for each in out.splitlines()] == lines
    pipe(f"{line('u')}\nExplain".encode())
    run()
    pipe(f"{line('u')}\n\n{line('u')}\n".encode())
    assert "read it with --messages -" in run(status=1).err


@pytest.mark.parametrize(
    ("flag", "text"), [("--messages", f"{line('u1')}\r\n\r\n{line('u2')}"), ("--prompt-file", "u1\r\nu2\r\n")]
)
def test_a_dash_takes_the_lines_of_standard_input(run, pipe, flag, text):
    pipe(text.encode())
    out, err = run(flag, "-", "--json")
    assert [json.loads(each)["prompt"] for each in out.splitlines()] == ["u1", "u2"]
    assert "is not read" not in err
    pipe(b"\n\xff")
    assert "line 2 of standard input is not UTF-8" in run(flag, "-", status=1).err


def test_a_template_from_a_file(run, write, sent, tokenizer):
    template = "\ufeff{% for m in messages if m.role == 'user' %}\r\n[{{ m.content }}]{% endfor %}:\r\n\r\n"
    _, err = run("--chat-template", write(template, "template"), "--messages", write(line("s", "u")))
    assert sent == [tokenizer.encode("[u]:\n")] and "leaves out the system message" in err


def test_each_prompt_may_have_its_own_seed(run, write):
    def texts(*flags):
        return [json.loads(x)["text"] for x in run("--temperature", 1, "--json", *flags).out.splitlines()]

    first, second = (texts("--prompt", "u", "--seed", seed)[0] for seed in (1, 2))
    flags = "--messages", write("\n".join([line("u")] * 3)), "--batch-size", 2
    assert texts(*flags, "--seed", 1, 2, "--seed", 1) == [first, second, first] and first != second
    assert texts(*flags, "--seed", 2) == [second] * 3


def test_the_commands_of_a_chat(run, pipe, write, sent, tokenizer):
    pipe(b"x\n/help\n /clear \n/bye now\n/bye\nunread\n")
    out, err = run("--chat", "--system", "s", "--file", write("notes"))
    assert [tokenizer.decode(row) for row in sent] == [
        f"<system>s<end><user>notes\n\n{text}<end><assistant>" for text in ("x", "/bye now")
    ]
    assert all(f"\n{name}  " in err and name not in out for name in ("/clear", "/help", "/bye"))


@pytest.mark.parametrize(
    ("texts", "v32", "v4"),
    [
        (["u1"], "{U}u1{A}", None),
        (["s1", "u2", "a3", "u4"], "s1{U}u2{A}</think>a3{E}{U}u4{A}", None),
        (["u1", "u2"], "{U}u1{A}</think>{U}u2{A}", "{U}u1\n\nu2{A}"),
        (["s1", "a2", "a3", "u4"], "s1a2{E}a3{E}{U}u4{A}", "s1{A}</think>a2{E}a3{E}{U}u4{A}"),
        (["u1", "s2", "u3"], "{U}u1{A}</think>s2{U}u3{A}", "{U}u1s2{U}u3{A}"),
    ],
)
@pytest.mark.parametrize("variables", [{}, {"thinking": True}, {"enable_thinking": True}])
def test_deepseeks_format(tokenizer, texts, v32, v4, variables):
    """The expected texts are what vLLM 0.35's copies of the makers' encoders give."""
    for family, expected in (("deepseek_v32", v32), ("deepseek_v4", v4 or v32)):
        template = FAMILIES[family].chat_template
        text = tokenizer.apply_chat_template(
            turns(*texts), chat_template=template, tokenize=False, **variables
        )
        opening = "<think>" if variables else "</think>"
        assert text == START + expected.format(U=USER, A=ASSISTANT, E=END) + opening


@pytest.mark.parametrize("family", ["deepseek_v32", "deepseek_v4"])
def test_deepseek_converses_without_a_template(in_process, tmp_path, tokenizer, write, sent, family):
    own = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer, bos_token=START, eos_token=END
    )
    own.add_tokens([USER, ASSISTANT, "<think>", "</think>"])  # which are not special in the makers' file
    small_model(family, vocab_size=len(own)).save_pretrained(tmp_path)
    own.save_pretrained(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")  # as published
    flags = "--model", tmp_path, "--max-new-tokens", 1, "--chat-template-kwargs", '{"enable_thinking": true}'
    _, err = in_process(*flags, "--messages", write(line("u </think>", "a reason</think>7", "u")))
    names = [START, USER, *"uĠ</think>", ASSISTANT, "</think>", "7", END, USER, "u", ASSISTANT, "<think>"]
    assert own.convert_ids_to_tokens(sent[0]) == names and "the chat template" not in err
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    in_process(*flags, "--prompt", "u")
    assert sent[1] == own.encode("<user>u<end><assistant>")


@pytest.mark.parametrize(
    ("flags", "text", "message"),
    [
        (["--messages", "input"], f"{line('u')}\n\n{line('a')}", "line 3 of input ends with"),
        (["--messages", "input"], line("s" * 130, "u"), "line 1 of input has 136 tokens"),
        (["--messages", "input", "--chat-template", "strict"], line("u", "u"), "line 1 of input: the chat"),
        (["--prompt-file", "input"], f"x\n{line('u')}", "line 2 of input is a conversation in JSON"),
        (["--chat", "--file", "input"], "x" * 200, "the text of --file has 205 tokens"),
        (["--chat", "--chat-template", "input"], "\n{% for %}", "line 2 of the chat template is not Jinja"),
        (["--chat", "--chat-template", "input"], '{"chat_template": "x"}', "input is JSON"),
        (["--prompt", "x", "--chat-template", "input"], "{# #}", "the prompt comes to no tokens"),
        (["--chat", "--seed", 1, 2], "", "expected one for a chat"),
        (["--prompt", "x", "--seed", 1, 2], "", "--seed has 2 values"),
        (["--prompt", "x", "--draft", "."], "", "--draft .: there is no config.json"),
        (["--prompt", "x", "--check", "--adapter", "adapter"], "", "needs the peft package"),
        (["--prompt", "x", "--sample"], "", "min_p must be at most 1, got 5"),
        (["--prompt", "x"], "", "model.safetensors"),
    ],
    ids=lambda x: str(x)[-25:],
)
def test_a_refusal_needs_no_weights(run, random_model, write, pipe, monkeypatch, flags, text, message):
    (random_model / "model.safetensors").unlink()
    edit_json(random_model / "generation_config.json", min_p=5)
    monkeypatch.chdir(write(text).parent)
    monkeypatch.setattr("models.cli.check.is_peft_available", lambda: False)
    write("{{ raise_exception('one turn') if messages[1:] else messages[0].content }}", "strict")
    if "adapter" in flags:
        adapt(small_model("qwen3"), random_model.parent / "adapter", {QUERY: (4, 3)})
    pipe(b"")
    assert message in run(*flags, status=1).err


def test_a_chat_is_refused_without_a_template_or_input(run, random_model, pipe, monkeypatch):
    for name in ("model.safetensors", "chat_template.jinja"):
        (random_model / name).unlink()
    pipe(b"x\n")
    assert "give one with --chat-template" in run("--chat", status=1).err
    monkeypatch.setattr(sys, "stdin", None)
    assert "standard input is closed" in run("--chat", status=1).err
