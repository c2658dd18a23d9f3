"""What a recurrent model computes twice. test_step_loop.py checks that its answers are right."""

import random

from hypothesis import given
from hypothesis import strategies as st

from bench.forced import user_prompt
from magus_runtime.core.call import RequestUsage
from magus_runtime.core.recurrent_scheduler import RecurrentScheduler
from magus_runtime.llm.forks import encode_with_forks
from magus_runtime.llm.messages import Message, Prompt
from tests.runtime.core.test_scheduler import Scripted


def scheduler_with(num_states=16, step_tokens=100):
    return RecurrentScheduler(1000, step_tokens, 1, lambda span: True, num_states=num_states)


def run(scheduler, *prompts, reply=(), forks=()):
    """All at once. Returns the steps."""
    usage, plans = RequestUsage(), []
    for prompt in prompts:
        scheduler.add(call := Scripted(usage, prompt, reply))
        call.forks = forks
    while scheduler.running or scheduler.waiting:
        plans.append(plan := scheduler.plan())
        assert plan.chunks
        scheduler.commit(plan)
        for call in plan.ready:
            if call.accept():
                scheduler.remove(call)
    return plans


def num_computed(plans):
    return sum(len(plan.row_of_slot) for plan in plans)


@given(step_tokens=st.integers(1, 30), seed=st.integers(0, 10**6))
def test_siblings_compute_each_token_of_their_tree_once(step_tokens, seed):
    rng = random.Random(seed)
    prompts = [rng.choices([0, 1], [5, 1], k=rng.randint(1, 20)) for _ in range(rng.randint(2, 9))]
    tree = {tuple(prompt[: i + 1]) for prompt in prompts for i in range(len(prompt))}
    assert num_computed(run(scheduler_with(32, step_tokens), *prompts)) == len(tree)


def test_siblings_that_must_wait_for_a_state_still_share_their_prefix():
    prompts = [[*range(50), 100 + i, 7] for i in range(12)]
    assert num_computed(run(scheduler_with(num_states=4), *prompts)) == 50 + 12 * 2


def test_later_calls_start_at_a_fork_that_was_announced_however_short():
    scheduler = scheduler_with()
    run(scheduler, [*range(9), 100], reply=[1, 2, 3], forks=[5, 9])
    assert num_computed(run(scheduler, [*range(9), 101], [*range(9), 102], [*range(5), 103])) == 3


def test_a_fork_that_nobody_announced_is_computed_again_only_once():
    scheduler = scheduler_with()
    costs = [num_computed(run(scheduler, [*range(40), 100 + i])) for i in range(3)]
    assert costs == [41, 41, 1]


def test_a_fork_outlives_the_states_that_finished_calls_leave():
    scheduler = scheduler_with(num_states=4)
    run(scheduler, [*range(40), 100], forks=[40])
    for stranger in range(200, 220):
        run(scheduler, [stranger] * 3, reply=[1, 2])
    assert num_computed(run(scheduler, [*range(40), 101])) == 1


def test_decoding_updates_a_state_in_place():
    plans = run(scheduler_with(), [1, 2, 3], [1, 2, 4], reply=[5] * 6)
    assert [[read == write for read, write in plan.states] for plan in plans[-6:]] == [
        [True] * 2
    ] * 6


def test_the_forks_of_a_prompt_are_where_its_relatives_leave_it(load, photos):
    model = load()
    (photo,) = user_prompt(model, "Hi", photos[:1]).media
    page, system = "The rent is due. " * 40, Message("system", ["Be brief. " * 50])

    def asked(*parts, before=(), shared=0):
        return Prompt([*before, Message("user", parts)], num_shared_parts=shared)

    long_turn = asked("Count on. " * 80)
    relatives = [
        (asked(photo, "What is it?"), asked(photo, "Who is it?")),
        (asked(photo, "Why?", "\nLook.", shared=2), asked(photo, "Why?", "\nThink.")),
        (asked(photo, "Why", "\nLook.", shared=2), asked(photo, "Why")),
        (asked(page, "\nWhen?"), asked(page, "\nHow much?")),
        (asked("When?", before=[system]), asked("How?", before=[system])),
        (long_turn, asked("Go on.", before=[*long_turn.messages, Message("assistant", ["One."])])),
    ]
    for prompt, relative in relatives:
        ours, theirs = model.encode(prompt), model.encode(relative).tokens
        common = next((i for i, t in enumerate(ours.tokens) if t != theirs[i]), len(ours.tokens))
        forks = encode_with_forks(prompt, model.tokenizer).forks
        assert [fork for fork in forks if common - 2 <= fork <= common]
    short = asked("Hello")
    assert encode_with_forks(short, model.tokenizer).forks == []
