"""The Speaker, who words the reply of a plan that makes files."""

from collections.abc import Callable, Mapping

from magus.agents.cognition import prompts
from magus.agents.replies import few_shot, first_line_of, quoted, say, words_of
from magus_runtime.llm.client import ModelClient, RemoteError

_NOUNS = {"image": "picture", "video": "video", "audio": "sound"}
_GLUE = "here is are a an the of and with in s your"


async def speak(
    model: ModelClient,
    answer: str | None,
    made: Mapping[str, str],
    max_tokens: int,
    warn: Callable[[str], None],
) -> str:
    """The answer as it is, then a sentence about what was made: modality -> description.

    A sentence that leaves out a file, or adds words of its own, gives way to a plain one.
    """
    nouns = [_NOUNS[modality] for modality in made]
    facts = "\n".join(f"{_NOUNS[modality]}: {quoted(what)}" for modality, what in made.items())
    prompt = few_shot(prompts.SPEAKER, prompts.SPEAKER_EXAMPLES, facts, prompts.SPEAKER_START)
    sentence = ""
    try:
        if (reply := await say(model, prompt, max_tokens)).is_complete:
            sentence = f"{prompts.SPEAKER_START} {first_line_of(reply.text)}"
    except RemoteError as error:  # no reason to lose what was made
        warn(str(error))
    is_true = set(nouns) <= set(words_of(sentence)) <= set(words_of(f"{facts} {_GLUE}"))
    if not is_true:
        listed = " and the ".join(filter(None, [", the ".join(nouns[:-1]), nouns[-1]]))
        sentence = f"Here {'are' if len(made) > 1 else 'is'} the {listed}."
    return f"{answer}\n\n{sentence}" if answer else sentence
