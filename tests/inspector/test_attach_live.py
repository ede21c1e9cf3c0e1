"""Captures of a running vLLM, and what servers do over time."""

import msgpack
import pytest

from inspector.report.monitor_json import summary
from inspector.sources.attach import polling
from inspector.sources.attach.address import Address
from inspector.sources.attach.endpoint import Endpoint
from inspector.sources.attach.metrics import Metrics
from inspector.view import cache
from tests.harness import DATA, cli
from tests.servers import Rig, frames, http_server, removed, stored


@pytest.fixture
def followed(tokenizer):
    rig = Rig(tokenizer.name)
    rig.monitor.compares_all = True

    def follow(name, **address):
        with (DATA / "live" / f"vllm_{name}.msgpack").open("rb") as file:
            batches = [[b"", at.to_bytes(8, "big"), one[-1]] for at, one in enumerate(msgpack.Unpacker(file))]
        rig.publish(rig.attach(**address), batches)
        [found] = summary(rig.monitor)["sources"][-1]["caches"]
        return found, rig.monitor.caches[-1].timeline.live, " ".join(rig.monitor.take_warnings())

    yield follow
    rig.context.destroy(linger=0)


def config(blocks, engines=1):
    line = 'vllm:cache_config_info{{block_size="4",num_gpu_blocks="{}",engine="{}"}} 1\n'
    return "".join(line.format(blocks, engine) for engine in range(engines)).encode()


def test_announced_hits_hide_no_fault(followed):
    plain, announced = (followed(name)[0]["findings"] for name in ("midclock_plain", "midclock_full"))
    assert ([finding["kind"] for finding in plain], announced) == (["volatile_value"], plain)


def test_a_hybrids_groups_share_one_pool(followed):
    found, view, _ = followed("hybrid", num_blocks=48)
    assert (found["resident_blocks"], found["num_blocks"], found["partial"]) == (46, 48, None)
    assert ("absent" in str(found["findings"]), view.info.groups) == (False, "window:64,full")


def test_turns_are_told_apart_or_said_to_be_in_doubt(followed):
    assert "cannot tell" in followed("turns")[2]
    _, view, warnings = followed("turns_announced")
    assert (view.num_prompts, warnings) == (12, "")


@pytest.mark.parametrize("replay", [False, True])
def test_an_old_batch_that_comes_again_is_dropped(rig, replay, monkeypatch):
    monkeypatch.setattr("inspector.sources.attach.endpoint._REPLAY_SILENCE_SECONDS", 0)
    socket = rig.attach(replay=rig.socket()[1] if replay else None)
    batches = [frames(at, stored([at + 1], [at] * 4)) for at in range(4)]
    rig.publish(socket, batches[:3])
    socket.send_multipart(batches[1])
    rig.publish(socket, batches[3:])
    assert (summary(rig.monitor)["resident_blocks"], summary(rig.monitor)["partial"]) == (4, False)


def test_a_restart_with_another_size(rig, monkeypatch):
    monkeypatch.setattr(polling, "_EVERY_SECONDS", 0.01)
    sizes, asked = [9], []
    with http_server(lambda request: (asked.append(1), request.reply(config(sizes[-1])))) as url:
        socket = rig.attach(num_blocks=8)
        polling.Polling(rig.monitor, url, [rig.feed])
        rig.publish(socket, [frames(0, stored([1], range(4)))])
        rig.until(lambda: len(asked) > 2)
        sizes.append(21)
        rig.until(lambda: rig.feed.stream.watched.timeline.live.info.num_blocks == 20)
        rig.publish(socket, [frames(0, stored(list(range(1, 13)), range(48)))])
    [found] = summary(rig.monitor)["sources"][0]["caches"]
    assert (found["resident_blocks"], found["num_blocks"]) == (12, 20)


def test_each_data_parallel_rank_has_its_share_of_the_blocks():
    with http_server(lambda request: request.reply(config(2000, engines=2))) as url:
        assert Metrics.of(url).size(1) == (4, 999)


def test_hints_name_the_true_cause(rig):
    first = Endpoint(rig.monitor, rig.context, Address("tcp://127.0.0.1:*", bind=True))
    taken = first._socket.last_endpoint.decode()
    second = Endpoint(rig.monitor, rig.context, Address(taken, bind=None))
    second.lose_patience()
    assert "another attach" in second.trouble()
    assert "another attach" in cli("attach", taken, "--bind", "--json").stderr
    with http_server(lambda request: request.reply({})) as url:
        assert "Leave out --server" in cli("attach", url, "--server", url, "--json").stderr


def test_findings_that_lack_old_prompts_are_partial_and_churn_is_recent(rig, monkeypatch):
    monkeypatch.setattr(cache, "KEPT_PROMPTS", 3)
    rig.publish(rig.attach(), [frames(at, stored([at + 1], [at] * 4), removed([at + 1])) for at in range(5)])
    view = rig.monitor.caches[0].timeline.live
    assert summary(rig.monitor)["sources"][0]["caches"][0]["partial"] == "Findings are of the last 3 of 5 prompts."
    assert view.churn(view.began + 10) > 0.4 > 1e-6 > view.churn(view.began + 600)
