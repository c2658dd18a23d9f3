"""The agents and the search, on a scripted model whose calls end in an order that the test sets."""

import asyncio

import pytest

from magus.agents.action_registry import ActionRegistry
from magus.agents.reasoning.actions import ACTIONS, Augmenter, Expert
from magus.agents.reasoning.answering import AnswerAgent
from magus.agents.reasoning.expert_search import ExpertSearch
from magus.agents.reasoning.prompts import SELECTOR, SUMMARIZER
from magus.pipeline.question import Question
from magus.pipeline.step_inputs import StepInputs
from magus.pipeline.trace import RequestTrace
from magus.profiles import load_profile
from magus_runtime.llm.calls import Choice, Generation
from magus_runtime.multimodal.pieces import Media

EXPERTS = {name: action for name, action in ACTIONS.items() if isinstance(action, Expert)}
LOGIC, GENERAL, CULTURAL, *_ = EXPERTS
PICTURE = Media("image", 0, (), (), None, 0)
FOREVER = 10**9


class Scripted:
    """An expert's advice is its own name, so a summary's prompt shows which advice it carries."""

    def __init__(self, scores=None, turns=None):
        self.scores, self.turns = scores or {}, turns or {}
        self.prompts, self.cancelled, self.seeds = [], [], {}

    def client(self, role):
        return self

    async def _take_turns(self, prompt, who):
        self.prompts.append(prompt)
        try:
            for _ in range(self.turns.get(who, 0)):
                await asyncio.sleep(0)
        except asyncio.CancelledError:
            self.cancelled.append(who)
            raise

    async def generate(self, prompt, max_tokens, sampling, watch):
        (name,) = (name for name, e in EXPERTS.items() if e.instruction in text_of(prompt))
        self.seeds[name] = sampling.seed
        await self._take_turns(prompt, name)
        return Generation(f"[{name}]", [0], [0.5], True)

    async def choose(self, prompt, options):
        if SELECTOR in text_of(prompt):
            await self._take_turns(prompt, "selector")
            return Choice(list(range(len(options))), [])
        advice = tuple(name for name in EXPERTS if f"[{name}]" in text_of(prompt))
        await self._take_turns(prompt, advice)
        score = self.scores.get(advice, 0.6)
        return Choice([score, 1 - score] if advice else [1 - score, score], [0.25, 0.125])


def text_of(prompt):
    return "".join(p for m in prompt.messages for p in m.parts if isinstance(p, str))


def run(model, kinds=("image",), deadline_s=None, tools=None, **changes):
    """The best node, the search, and the warnings."""
    settings = load_profile("small").search.replaced({"expansion": "selector"} | changes)
    registry = ActionRegistry({})
    for name, function in (tools or {}).items():
        registry.add_tool(name, "is a tool", function, None)
    actions, warnings = registry.for_reasoning(kinds, settings)
    scene, trace = StepInputs(parts=[PICTURE] * len(kinds)), RequestTrace()
    question = Question.parse("Is it red?")
    reasoning = ExpertSearch(AnswerAgent(model, trace, settings, question, scene), None, actions)

    async def search():
        now = asyncio.get_running_loop().time()
        outcome = await reasoning.run(None if deadline_s is None else now + deadline_s)
        assert asyncio.all_tasks() == {asyncio.current_task()}
        return outcome

    searched = asyncio.run(search())
    return searched.nodes[searched.best], searched, warnings + trace.warnings


def test_a_confident_root_ends_the_search():
    model = Scripted({(): 0.8})
    best, trace, _ = run(model)
    assert (best.text, best.score, trace.stop, len(model.prompts)) == ("no", 0.8, "threshold", 1)


def test_the_standard_search_makes_ten_calls_and_the_best_node_wins():
    model = Scripted({(GENERAL,): 0.7, (GENERAL, CULTURAL): 0.9})
    best, trace, _ = run(model, threshold=1, expansion="all", depth=2)
    assert (best.text, best.score, len(model.prompts)) == ("yes", 0.9, 10)
    assert [(node.actions, node.parent) for node in trace.nodes] == [
        ([], None),
        ([LOGIC], 0),
        ([GENERAL], 0),
        ([CULTURAL], 0),
        ([LOGIC, GENERAL], 2),
        ([GENERAL, CULTURAL], 2),
        ([LOGIC, CULTURAL], 1),
    ]


def test_the_selector_is_asked_once_and_its_ranking_is_followed():
    model = Scripted()
    _, trace, _ = run(model, depth=2)
    want = [[], [CULTURAL], [GENERAL], [GENERAL, CULTURAL]]
    assert [node.actions for node in trace.nodes] == want
    assert sum(SELECTOR in text_of(prompt) for prompt in model.prompts) == 1
    assert trace.nodes[-1].notes == {GENERAL: f"[{GENERAL}]", CULTURAL: f"[{CULTURAL}]"}


def test_the_earlier_winner_wins_though_it_ends_last_and_later_branches_are_cancelled():
    model = Scripted({(LOGIC,): 0.85, (GENERAL,): 0.99}, turns={LOGIC: 50, CULTURAL: FOREVER})
    best, trace, _ = run(model, expansion="all")
    assert (best.score, len(trace.nodes), model.cancelled) == (0.85, 2, [CULTURAL])


def test_the_advice_of_a_cancelled_branch_stops_while_earlier_branches_still_run():
    model = Scripted({(GENERAL,): 0.99}, turns={(LOGIC,): 400, CULTURAL: 200})
    run(model, expansion="all")
    assert model.cancelled == [CULTURAL]


def test_a_deadline_returns_the_best_node_so_far():
    model = Scripted({(CULTURAL,): 0.7}, turns={LOGIC: FOREVER})
    best, trace, _ = run(model, deadline_s=0.5, expansion="all")
    assert (best.score, trace.stop, len(trace.nodes)) == (0.7, "deadline", 3)


def test_a_deadline_that_has_passed_still_gives_the_plain_answer():
    model = Scripted(turns={(): 20})
    best, trace, _ = run(model, deadline_s=0)
    assert (best.text, trace.stop, len(model.prompts)) == ("no", "deadline", 1)


def test_an_error_in_one_branch_stops_the_others():
    model = Scripted({(GENERAL,): None}, turns={LOGIC: FOREVER})
    with pytest.raises(TypeError):
        run(model, expansion="all")
    assert model.cancelled == [LOGIC]


@pytest.mark.parametrize("order", ["media_first", "role_first"])
def test_the_prompt_order(order):
    model = Scripted()
    run(model, prompt_order=order, depth=1)
    firsts = [prompt.messages[0] for prompt in model.prompts]
    if order == "media_first":
        assert all(message.parts[:2] == [PICTURE, "Is it red?"] for message in firsts)
    else:
        assert {message.role for message in firsts} == {"system"}
        assert firsts[-1].parts == [SUMMARIZER]


def test_raw_confidence_is_a_setting():
    assert run(Scripted(), closed_confidence="raw", depth=0)[0].score == 0.125


def test_without_an_image_only_the_expert_in_logic_is_asked():
    _, trace, _ = run(Scripted(), kinds=[])
    assert ([node.actions for node in trace.nodes], trace.stop) == ([[], [LOGIC]], "exhausted")


def test_seeds_depend_on_the_request_and_the_action_and_not_on_timing():
    models = [Scripted(), Scripted(), Scripted()]
    run(models[0], expansion="all")
    run(models[1], expansion="all", actions=[CULTURAL, LOGIC, GENERAL])
    run(models[2], expansion="all", seed=1)
    assert models[0].seeds == models[1].seeds
    assert len({*models[0].seeds.values(), *models[2].seeds.values()}) == 6


def test_an_expert_that_needs_an_image_is_left_out_without_one():
    _, trace, warnings = run(Scripted(), kinds=[], actions=[GENERAL])
    assert (len(trace.nodes), warnings) == (1, [f"{GENERAL} was left out: it needs image input"])


@pytest.mark.parametrize(("kind", "num_experts"), [("image", 3), ("audio", 3), ("video", 4)])
def test_each_kind_of_input_gets_the_papers_actions_and_its_augmenter_only_on_request(
    kind, num_experts
):
    def offered(**changes):
        settings = load_profile("small").search.replaced(changes)
        return [type(action) for action in ActionRegistry({}).for_reasoning([kind], settings)[0]]

    assert offered() == [Expert] * num_experts
    assert offered(augmenters=True) == [Expert] * num_experts + [Augmenter]
    assert offered(actions=[name for name in ACTIONS if name not in EXPERTS]) == [Augmenter]


@pytest.mark.parametrize("expansion", ["selector", "all"])
@pytest.mark.parametrize(
    ("function", "cause"), [(lambda *_: 1 / 0, "division by zero"), (lambda *_: 7, "returned int")]
)
def test_a_failed_action_leaves_the_search_that_never_had_it(expansion, function, cause):
    models = [Scripted({(GENERAL,): 0.7}), Scripted({(GENERAL,): 0.7})]
    _, without, _ = run(models[0], expansion=expansion)
    _, failed, (warning,) = run(models[1], expansion=expansion, tools={"mine": function})
    assert failed == without
    assert warning.startswith("mine was left out: ")
    assert cause in warning
    assert models[1].prompts.count(models[0].prompts[0]) == 1  # the root is not answered again


def test_a_tool_may_be_a_coroutine():
    async def tool(question, paths):
        return f"About\n{question}"

    _, trace, _ = run(Scripted(), tools={"mine": tool}, actions=["mine"])
    assert trace.nodes[1].notes == {"mine": "About Is it red?"}
