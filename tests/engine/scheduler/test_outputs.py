"""What the scheduler sends a model runner. Every toy runner also checks its copy at each step."""

from tests.support.engines import generate
from tests.support.toy import PAGE, toy_engine


def outputs_for(prompts, length, **sizes):
    engine, outputs = toy_engine(**sizes), []
    launch = engine.runner.launch
    engine.runner.launch = lambda scheduled: (outputs.append(scheduled), launch(scheduled))
    generate(engine, prompts, length)
    return engine, outputs


def test_a_stream_is_described_once_and_its_page_table_only_when_it_gains_a_page():
    _, outputs = outputs_for([[1]], 3 * PAGE)
    assert [len(output.new_requests) for output in outputs] == [1] + [0] * (3 * PAGE - 1)
    assert [output.starts[0] for output in outputs if output.page_tables] == [0, PAGE, 2 * PAGE]
    tables = [output.page_tables[0].pages for output in outputs if output.page_tables]
    assert list(map(len, tables)) == [1, 2, 3]


def test_a_new_request_takes_the_slot_of_a_finished_one_in_the_same_step():
    _, outputs = outputs_for([[1], [2]], 2, max_running=1)
    assert [output.finished_slots for output in outputs] == [[], [], [0], []]
    assert [(new.slot, new.request_id) for new in outputs[2].new_requests] == [(0, "1")]


def test_a_retracted_request_is_new_again_when_it_resumes():
    engine, outputs = outputs_for([[1], [2]], 100, num_pages=30)
    assert engine.scheduler.totals.retractions == 1
    announced = [new.request_id for output in outputs for new in output.new_requests]
    assert announced == ["0", "1", "1"]
