"""One visit to every route with the official client, which checks each reply against its types."""

import json

import httpx2
import openai
import pytest

from tests.helpers.serving import BASE, events_of, image, user

TOOL = {
    "name": "set_light",
    "parameters": {
        "type": "object",
        "properties": {"colour": {"enum": ["red", "green"]}},
        "required": ["colour"],
    },
}


def visit(url, key, photo, video, speech):
    """What each gave, without ids and times. The server needs a generator of images."""
    options = {"api_key": key, "max_retries": 0, "_strict_response_validation": True}
    with (
        openai.OpenAI(base_url=f"{url}/v1", **options) as client,
        httpx2.Client(base_url=f"{url}/v1", timeout=300) as http,
    ):
        keyless = http.post("embeddings", json={"input": "a"}).status_code
        http.headers["Authorization"] = f"Bearer {key}"
        models = [client.models.retrieve(model.id).id for model in client.models.list()]
        found = {"models": models, "keyless": keyless, "refusals": _refusals(client, photo, speech)}
        found |= _generated(client, http, photo)
        return found | _perceived(client, photo, speech) | _uploaded(client, http, video, speech)


def _refusals(client, photo, speech):
    """Those that only a worker can make, since they need a model or a file's content."""

    def refusal(route, **fields):
        with pytest.raises(openai.BadRequestError) as raised:
            route.create(**fields)
        return raised.value.body

    heard = client.audio.transcriptions
    return [
        refusal(heard, model="magus", file=photo),
        refusal(heard, model="magus", file=speech, language="Elvish", stream=True),
        refusal(client.embeddings, model="magus", input="a", dimensions=3),
        refusal(client.embeddings, model="magus", input="data:image/png;base64,AAAA"),
        refusal(client.completions, **BASE, prompt=[10**8]),
        refusal(client.responses, model="magus-base", input="1 2 3 " * 20_000, stream=True),
    ]


def _generated(client, http, photo):
    chat, messages = client.chat.completions.create, [user(image(photo), "Hi")]
    tools = {"tools": [{"type": "function", "function": TOOL}], "tool_choice": "required"}
    tools |= {"parallel_tool_calls": False, "max_tokens": 200}
    (call,) = chat(**BASE | tools, messages=messages).choices[0].message.tool_calls
    sampled = {"n": 2, "temperature": 1, "seed": 1, "extra_body": {"top_k": 5}}
    forks = chat(**BASE | sampled, messages=messages).choices
    asked = {"model": "magus-base", "input": "Hi", "max_output_tokens": 16}
    events = list(client.responses.create(**asked, stream=True))
    # The client's type forbids the null finish_reason of a chunk, which OpenAI sends too.
    lax = client.copy(_extra_kwargs={"_strict_response_validation": False})
    pieces = list(lax.completions.create(**BASE, prompt="Once", stream=True))
    picture = client.images.generate(prompt="a fox", extra_body={"depth": 0}).data[0]
    return {
        "chat": chat(model="magus", messages=messages).choices[0].message.content,
        "call": (call.function.name, json.loads(call.function.arguments)),
        "forks": [choice.message.content for choice in forks],
        "response": client.responses.create(**asked).output_text,
        "streamed response": "".join(e.delta for e in events if e.type.endswith("text.delta")),
        "completion": client.completions.create(**BASE, prompt="Once").choices[0].text,
        "streamed completion": "".join(piece.choices[0].text for piece in pieces),
        "image": picture.b64_json[:11],
        "ask": http.post("ask", json={"question": "Hi"}).json()["text"],
    }


def _perceived(client, photo, speech):
    heard = {"model": "magus", "file": speech}
    transcribe = client.audio.transcriptions.create
    *deltas, _ = transcribe(**heard, stream=True)
    given = {"model": "magus", "input": ["a red kite", image(photo)], "encoding_format": "float"}
    return {
        "transcription": transcribe(**heard, response_format="verbose_json").text,
        "streamed transcription": "".join(each.delta for each in deltas),
        "embeddings": [each.embedding for each in client.embeddings.create(**given).data],
    }


def _uploaded(client, http, video, speech):
    ids = [client.files.create(file=path, purpose="user_data").id for path in (video, speech)]
    statuses = [client.files.wait_for_processing(id_, poll_interval=0.1).status for id_ in ids]
    cues = http.get(f"files/{ids[1]}/transcript").json()["data"]
    query = {"query": cues[0]["text"], "stream": True}
    *progress, (_, result) = events_of(http.post("find", json=query))
    said = [hit for hit in result["data"] if hit["source"] == "said"]
    return {
        "statuses": statuses,
        "listed": set(ids) <= {file.id for file in client.files.list()},
        "content": client.files.content(ids[1]).read() == speech.read_bytes(),
        "transcript": " ".join(cue["text"] for cue in cues),
        "progress": {name for name, _ in progress},
        "found": (ids.index(said[0]["file"]), result["warnings"]),
        "thumbnail": http.get(f"files/{ids[0]}/thumbnail?time_s=1").raise_for_status().content,
        "deleted": [client.files.delete(id_).deleted for id_ in ids],
    }
