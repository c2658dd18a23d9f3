"""Chat templates with the tool formats of real families, and a model that follows a script."""

import json
from collections import deque
from contextlib import contextmanager

from tokenizers import AddedToken

from magus_engines.weights.checkpoint import CheckpointFiles
from magus_runtime.llm.messages import ChatTokenizer
from tests.helpers.serving import served
from tests.helpers.tiny_chat import make_tokenizer, save_text_model

Q = '<|"|>'
_SPECIAL = ["<|tool_call>", "<tool_call|>", Q, "<|tool_response>", "<|python_tag|>"]
_FRAME = (
    "{% if tools %}<|turn>system\n{% for t in tools %}{{ t.function | tojson }}{% endfor %}<turn|>"
    "{% endif %}{% for m in messages %}<|turn>{{ m.role + '\n' }}"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}{% for c in m.tool_calls or [] %}{% set f = c.function %}CALL{% endfor %}"
    "<turn|>{% endfor %}<|turn>assistant{{ '\n' }}"
)
_CALLS = {
    "hermes": (
        '<tool_call>\n{{ {"name": f.name, "arguments": f.arguments} | tojson }}\n</tool_call>'
    ),
    "xml": (
        "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments | items %}"
        "<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
    ),
    "gemma": (
        "<|tool_call>call:{{ f.name + '{' }}{% for k, v in f.arguments | dictsort %}"
        f"{{{{ k }}}}:{Q}{{{{ v }}}}{Q}"
        "{{ ',' if not loop.last }}{% endfor %}}<tool_call|>"
    ),
    "llama": (
        "{{ raise_exception('one call at a time') if not loop.first }}"
        '{{ {"name": f.name, "parameters": f.arguments} | tojson }}'
    ),
}
TEMPLATES = {name: _FRAME.replace("CALL", call) for name, call in _CALLS.items()}
TEMPLATES["plain"] = (  # as Gemma 3's: it knows no tools, and insists that roles alternate
    "{% for m in messages if m.role != 'system' %}"
    "{{ raise_exception('take turns') if m.role != loop.cycle('user', 'assistant') }}{% endfor %}"
    "{% for m in messages %}<|turn>{{ m.role }}\n{{ m.content }}<turn|>{% endfor %}<|turn>assistant"
)


def save_tokenizer(folder, template):
    """Over the one that `folder` may have. Gives Transformers'."""
    stock = make_tokenizer(template)
    stock.add_tokens([AddedToken("</tool_call>", normalized=False)])
    stock.add_tokens(_SPECIAL, special_tokens=True)
    stock.save_pretrained(folder)
    return stock


def tokenizers_of(folder, template):
    stock = save_tokenizer(folder, template)
    (folder / "config.json").write_text("{}")
    return ChatTokenizer(CheckpointFiles("tiny", folder)), stock


def written(form, name, arguments):
    """A call, as a model that was trained on that format writes it."""
    as_json = json.dumps(arguments, ensure_ascii=False)
    if form == "hermes":
        return f'<tool_call>\n{{"name": "{name}", "arguments": {as_json}}}\n</tool_call>'
    if form == "xml":
        tags = "".join(
            f"<parameter={k}>\n{_tagged(v)}\n</parameter>\n" for k, v in arguments.items()
        )
        return f"<tool_call>\n<function={name}>\n{tags}</function>\n</tool_call>"
    if form == "gemma":
        return f"<|tool_call>call:{name}{_bare(arguments)}<tool_call|>"
    keys = ("name", "parameters") if form == "llama" else ("tool", "arguments")
    return f'{{"{keys[0]}": "{name}", "{keys[1]}": {as_json}}}'


def _tagged(value):
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list) else value


def _bare(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_bare(value[key])}" for key in sorted(value)) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_bare, value))}]"
    return Q + value + Q if isinstance(value, str) else json.dumps(value)


@contextmanager
def scripted_server(profile_in, folder, form):
    """After `will_write`, its model leans to those tokens, one at each step, and then to its end.

    `prompts` has the text of each prompt.
    """
    save_text_model(folder / "model", TEMPLATES[form], max_position_embeddings=2048)
    save_tokenizer(folder / "model", TEMPLATES[form])
    keys = {"name": folder / "model", "speculative_decoding": False}  # so a step is one token
    with served(profile_in(folder)(**keys)) as server:
        model, script = server.service.model(), deque()
        decoder, tokenizer = model.loop.executor.decoder, model.tokenizer
        run, encode = decoder.run, model.encode

        def leaning(step):
            logits = run(step)
            if len(logits):
                logits[:, script.popleft() if script else tokenizer.end_tokens[0]] += 100
            return logits

        def noting(prompt):
            server.prompts.append(tokenizer.backend.decode(encode(prompt).tokens, False))
            return encode(prompt)

        def will_write(text):
            script.clear()
            script.extend(tokenizer.encode_markup(text))

        decoder.run, model.encode, server.will_write, server.prompts = (
            leaning,
            noting,
            will_write,
            [],
        )
        yield server
