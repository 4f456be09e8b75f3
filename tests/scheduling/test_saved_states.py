"""Where recurrent states are saved and how long they stay, counted in tokens computed, with no model."""

from random import Random

import pytest

from tests.scheduling.test_fairness import Engine, size
from ullage.messages.requests import TokenScore
from ullage.messages.state import RecurrentGroup
from ullage.messages.steps import StepResult

STATE_BLOCKS = 100  # as in Qwen3.5-0.8B, where a state takes the room of about 1,600 tokens


def text(count, seed):
    return Random(seed).choices(range(1000), k=count)


@pytest.fixture(params=[False, True], ids=["in turn", "overlapped"])
def new_engine(request):
    return lambda **keys: Engine(overlap=request.param, recurrent=RecurrentGroup(STATE_BLOCKS), **keys)


def run(engine, prompt, max_tokens=1, **keys):
    call = engine.submit(prompt, max_tokens, **keys)
    engine.finish()
    return call


def computed_count(engine):
    return sum(map(size, engine.plans))


@pytest.mark.parametrize("reply_count", [5, 250, 1000])
@pytest.mark.parametrize("rewritten_count", [None, 0, 9])
def test_each_turn_of_a_chat_recomputes_little(new_engine, reply_count, rewritten_count):
    """A template keeps the reply, or writes a short one in its place and changes the tokens before it."""
    engine, history = new_engine(), text(4001, 0)
    reply = run(engine, history, reply_count).tokens
    for turn in range(1, 4):
        if rewritten_count is not None:
            history, reply = history[: len(history) - rewritten_count], text(40, -turn - 9)
        history = history + reply + text(30, turn)
        call = run(engine, history, reply_count)
        assert len(history) - call.cached_count < 512
        reply = call.tokens


def test_a_long_reply_in_a_small_pool_flushes_neither_its_prompts_state_nor_its_blocks(new_engine):
    engine, prompt = new_engine(blocks=(4000 + 1000) // 16 + STATE_BLOCKS + 20), text(4000, 0)
    run(engine, prompt, 1000)
    assert run(engine, prompt[:-3] + text(50, 1)).cached_count == 3984


def test_a_long_reply_reuses_its_own_states_pages_and_leaves_another_chat_cached(new_engine):
    engine, prompt = new_engine(blocks=(1000 + 3000) // 16 + 2 * STATE_BLOCKS + 20), text(1000, 0)
    run(engine, prompt)
    run(engine, 10, 2900)
    assert sum(len(plan.saves) for plan in engine.plans) > 10
    assert run(engine, prompt + text(50, 1)).cached_count == 976


def test_a_prompts_state_is_as_fresh_as_its_blocks_when_the_reply_ends(new_engine):
    engine, prompt = new_engine(blocks=3 * STATE_BLOCKS + 90), text(200, 0)
    chat = engine.submit(prompt, 200)
    engine.run_until(lambda: chat.tokens)
    engine.submit(200), engine.submit(200)
    engine.finish()
    run(engine, 200), run(engine, 200)
    assert run(engine, prompt + text(50, 1)).cached_count == 176


def test_short_prompts_save_nothing_and_take_one_step(new_engine):
    engine = new_engine()
    assert [run(engine, 128, 50).wait for _ in range(3)] == [1, 1, 1]
    assert not any(plan.saves for plan in engine.plans)


def test_requests_that_follow_one_another_come_to_share_a_system_prompt(new_engine):
    engine, system = new_engine(), text(3000, 0)
    hits = [run(engine, system + text(300, seed)).cached_count for seed in range(1, 5)]
    assert hits == [0, 2816, 2992, 2992]  # the second finds a rolling state, and saves one at the fork


@pytest.mark.parametrize("question_count", [10, 300])
def test_requests_that_arrive_together_share_a_system_prompt(new_engine, question_count):
    """If the second's turn comes after the first has passed the fork, it goes on from a rolling state."""
    engine, system = new_engine(), text(3000, 0)
    for seed in range(1, 13):
        engine.submit(system + text(question_count, seed))
    engine.finish()
    assert computed_count(engine) <= 3000 + 12 * question_count + 11 * (3000 % 16) + 256


def test_a_prompt_is_asked_to_save_at_the_fork_for_one_that_waits(new_engine):
    engine, system = new_engine(), text(1000, 0)
    engine.submit(system + text(3000, 1))
    second = engine.submit(system + text(300, 2))
    engine.finish()
    assert second.cached_count == 992


def test_if_the_first_has_passed_the_fork_the_second_saves_there_for_the_rest(new_engine):
    engine, system = new_engine(), text(200, 0)
    engine.submit(system + text(3000, 1))
    engine.step(2)
    calls = [engine.submit(system + text(300, seed)) for seed in range(2, 7)]
    engine.finish()
    assert sorted(call.cached_count for call in calls) == [0, 192, 192, 192, 192]


@pytest.mark.parametrize("prompt_count", [100, 4000])
def test_samples_compute_their_prompt_once(new_engine, prompt_count):
    engine = new_engine()
    run(engine, prompt_count, n=16)
    assert computed_count(engine) <= prompt_count + 15 * 32


def test_nobody_waits_for_a_state_that_there_is_no_room_to_save():
    engine, system = Engine(blocks=600, recurrent=RecurrentGroup(590)), text(2000, 0)
    engine.submit(system + text(3000, 1))
    engine.step()
    engine.submit(system + text(200, 2))
    engine.step()
    assert engine.scheduler.occupancy().running_count == 2
    engine.finish()
    assert not any(plan.saves for plan in engine.plans)


def test_a_sequence_that_gives_up_its_slot_goes_on_from_a_recent_state(new_engine):
    engine = new_engine(slots=2)
    engine.submit(1000, 2000)
    victim = engine.submit(3000, 1500)
    engine.run_until(lambda: len(victim.tokens) > 1000)
    run(engine, 10)
    assert engine.scheduler.occupancy().preemption_count == 1
    assert computed_count(engine) < 3000 + 4500 + 10 + 256


def test_saved_states_cause_no_preemption_and_delay_no_reply(new_engine):
    engine = new_engine(blocks=4 * (1200 // 16) + 4)
    calls = [engine.submit(200, 1000) for _ in range(4)]
    engine.finish()
    assert any(plan.saves for plan in engine.plans)
    assert engine.scheduler.occupancy().preemption_count == 0
    assert all(call.token_steps[-1] - call.token_steps[0] == 999 for call in calls)


@pytest.mark.parametrize("spare_count", range(4))
def test_a_save_in_flight_leaves_a_block_for_the_next_step(spare_count):
    """The first save is due when the two hold 16 blocks each, and the next step needs another."""
    engine = Engine(
        overlap=True, blocks=32 + STATE_BLOCKS + spare_count, recurrent=RecurrentGroup(STATE_BLOCKS)
    )
    calls = [engine.submit(prompt_count, 200) for prompt_count in (100, 98)]
    engine.finish()
    assert all(call.token_steps[-1] - call.token_steps[0] == 199 for call in calls)


def test_a_hit_is_admitted_although_its_new_blocks_need_the_states_pages(new_engine):
    engine, prompt = new_engine(blocks=200), text(1000, 0)
    run(engine, prompt)
    assert run(engine, prompt + text(2190, 1)).cached_count == 976


def test_a_state_whose_step_fails_the_finite_check_is_not_published():
    engine, prompt = Engine(recurrent=RecurrentGroup(STATE_BLOCKS)), text(200, 0)
    engine.submit(prompt)
    assert engine.scheduler.schedule().saves
    engine.scheduler.complete(StepResult([TokenScore(0, 0.0, 1, (), ())], {0: "not_finite"}))
    assert engine.pool.used_block_count == 0 and not engine.pool._block_of
