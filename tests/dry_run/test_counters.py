"""Branches that wait for a counter are taken when, and only if, the real job takes them."""

import pytest

from torchstray.dry_run.job import Plan
from torchstray.report.finding import Location

LOOPS = {
    "range": "for step in range(1, 10_001):\n    train()\n    TEST",
    "while": "step = 0\nwhile step < 10_000:\n    train()\n    step += 1\n    TEST",
    "break": "step = 0\nwhile True:\n    if step >= 10_000: break\n    train()\n    step += 1\n    TEST",
    "nested": "step = 0\nfor _ in range(100):\n  for i in range(100):\n    train(); step += 1\n    TEST",
}


@pytest.mark.parametrize("loop", LOOPS)
def test_each_test_is_met_if_the_real_job_meets_it(shortened, loop):
    met = ["step % 3000 == 0", "step == 4321", "step > 9000", "step in (7000, 20_000)", "not step % 3001"]
    met += ["step > 5000 and step % 7 == 0", "6000 <= step < 6500"]
    never = ["step % 20_000 == 0", "step == 10_050", "step > 20_000", "step < 0"]
    tests = "\n    ".join(f"if {test}: seen.append({test!r})" for test in (*met, *never))
    assert set(shortened("\n" + LOOPS[loop].replace("TEST", tests)).seen) == set(met)


def test_phases_come_in_order_with_their_true_numbers(shortened):
    result = shortened("""
        for epoch in range(90):
            train()
            seen.append([epoch, "early" if epoch < 30 else "middle" if epoch <= 60 else "late"])
    """)
    assert result.seen == [[0, "early"], [1, "early"], [30, "middle"], [61, "late"], [89, "late"]]


def test_a_test_on_the_epoch_is_not_met_by_cutting_the_inner_loop(shortened):
    result = shortened("""
        for epoch in range(3):
            for i in range(1000):
                train()
                if epoch >= 2 or epoch % 50 == 49:
                    seen.append(epoch)
    """)
    assert set(result.seen) == {2}


def test_a_limit_on_steps_ends_both_loops_and_gives_their_length(shortened):
    result = shortened("""
        state = {"global_step": 0}
        for epoch in range(1000):
            for i in range(5000):
                train()
                state["global_step"] += 1
                if state["global_step"] >= 300:
                    break
            seen.append(epoch)
            if state["global_step"] >= 300:
                break
    """)
    assert (result.seen, result.cuts[4][1]) == ([0], 300)


def test_early_stopping_does_not_hide_a_later_phase(shortened):
    result = shortened("""
        bad_epochs = 0
        for epoch in range(100):
            train()
            if epoch in (40, 70):
                seen.append(epoch)
            bad_epochs += 1
            if bad_epochs >= 10:
                seen.append("stopped")
                break
    """)
    assert result.seen == [40, 70, "stopped"]


def test_accumulated_gradients_are_applied_twice_before_the_cut(shortened):
    source = """
        for i in range(10_000):
            infer().sum().backward()
            if (i + 1) % 8 == 0:
                optimizer.step()
                seen.append(i)
    """
    assert shortened(source, seconds_each=0.1).seen == [7, 15, 9999]


@pytest.mark.parametrize("zero", ["0.0", "torch.zeros(1).cuda()"])
def test_the_best_model_is_saved_although_made_up_results_do_not_improve(shortened, zero):
    result = shortened(f"""
        best = 0.0
        for epoch in range(90):
            train()
            accuracy = {zero}
            if accuracy > best:
                seen.append(epoch)
    """)
    assert result.seen == [0, 89]


def test_checks_and_sizes_of_data_are_left_alone(shortened):
    result = shortened("""
        step = 0
        for words in [[1] * (1 + each % 4) for each in range(1000)]:
            train()
            step += 1
            assert step < 100
            if step > 100:
                raise ValueError
            if len(words) > 8:
                seen.append(words)
    """)
    assert result.seen == []


def test_a_retry_can_leave_a_test_to_the_program(shortened, tmp_path):
    source = """
        for step in range(1, 5000):
            train()
            if step % 1000 == 0:
                seen.append(step)
    """
    plan = Plan(unforced=frozenset([Location(str(tmp_path / "job.py"), 4)]))
    assert shortened(source, plan=plan).seen == []


def test_a_buffer_is_full_only_when_it_is(shortened):
    result = shortened(
        """
        items, others, size = [], [], 0
        for step in range(100_000):
            train()
            if len(items) < 200:
                items.append(step)
            if size < 200:
                others.append(step)
                size += 1
            seen.append(len(items) > 150)
        assert len(items) == len(others) == len(seen)
    """,
        seconds_each=0.1,
    )
    assert (result.seen[0], result.seen[-1]) == (False, True)


def test_what_follows_a_loss_of_patience_is_reached(shortened):
    result = shortened("""
        best, counter = 9.0, 0
        for epoch in range(90):
            train()
            loss = 1 / (1 + epoch)
            if loss > best:
                counter += 1
                if counter >= 7:
                    seen.append("restored")
                    break
            else:
                best = loss
                seen.append(epoch)
    """)
    assert result.seen == [0, 1, "restored"]


def test_a_counter_can_be_a_tensor_or_be_assigned(shortened):
    result = shortened("""
        calls, n = torch.tensor(0).cuda(), 0
        for _ in range(9000):
            train()
            calls += 1
            n = n + 2
            seen.append([(calls > 5000).float().item(), n > 17_000])
    """)
    assert result.seen == [[0, False], [0, False], [1, False], [1, True], [1, True]]


SCHEDULES = {
    "early return": "if it < 2000: return 0\n    if it > 10_000: return 1\n    return (it - 2000) / 8000",
    "else": "if it + 1 <= 2000: x = 0\n    else: x = 1 - (10_000 - float(it)) / 8000\n    return x",
    "expression": "return 0 if it < 2000 else (it - 2000) / 8000",
}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_schedule_computes_with_the_step_that_its_test_was_answered_for(shortened, schedule):
    loop = LOOPS["while"].replace("TEST", "seen.append(decayed(step))")
    seen = shortened(f"\ndef decayed(it):\n    {SCHEDULES[schedule]}\n{loop}").seen
    assert (min(seen), seen[-1]) == (0, 1)


def test_an_index_stays_that_of_the_iterations_that_ran(shortened):
    test = "seen.append(step)\n    if step > 5000: last = step - 1; assert seen[last] == seen[step - 2] + 1"
    assert shortened("\n" + LOOPS["while"].replace("TEST", test)).seen
