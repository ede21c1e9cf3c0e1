"""`--metrics-port`, as Prometheus scrapes it."""

import re
import threading
from contextlib import closing

import pytest
from prometheus_client.parser import text_string_to_metric_families

from engine import events as ev
from inspector.config.inputs import read_log
from inspector.config.settings import Settings
from inspector.report.exporter import Exporter
from inspector.sources.attach.metrics import fetch
from inspector.sources.log_feed import LogFeed
from inspector.tui.app import InspectorApp
from tests.harness import DATA, cli, report
from tests.inspector.tui.conftest import Screen
from tests.servers import command, frames, stored, wait_for


def scrape(url):
    """By name, and by the value of its label if it has one."""
    samples = (one for family in text_string_to_metric_families(fetch(url).decode()) for one in family.samples)
    return {" ".join([one.name.removeprefix("prefix_inspect_"), *one.labels.values()]): one.value for one in samples}


def reasons(found):
    return {name.split()[1]: value for name, value in found.items() if name.startswith("uncached")}


def test_a_followed_log_has_the_figures_of_its_report():
    path = DATA / "provider-rules" / "effort_high_named.jsonl.gz"
    truth = report(path)
    with command("watch", path, "--follow", "--headless", "--metrics-port", 0, ready="") as process:
        url = wait_for(lambda: re.search(r"http://127.0.0.1:\d+/metrics", process.errors()))[0]
        wait_for(lambda: scrape(url)["analyzed_tokens"] == truth["prompt_tokens"])
        found = scrape(url)
    assert (found["requests_total"], found["prompt_tokens_total"]) == (truth["requests"], truth["prompt_tokens"])
    assert found["cached_tokens_total predicted"] == truth["cached_tokens"]
    assert reasons(found) == truth["uncached_tokens"]
    assert found["cost_dollars_total"] == pytest.approx(truth["cost"]["total"])
    assert truth["findings"]
    for finding in truth["findings"]:
        same = [one for one in truth["findings"] if one["kind"] == finding["kind"]]
        assert found[f"finding_lost_tokens {finding['kind']}"] == sum(one["lost_tokens"] for one in same)


def test_counters_outlast_a_restart_and_a_scrape_does_not_wait_for_findings(rig, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr("inspector.view.fleet.rankings", lambda _: lambda: release.wait() and [])
    socket = rig.attach()
    with closing(Exporter(rig.monitor, "127.0.0.1", 0)) as exporter:
        for counts in ((100, 40), (30, 10)):
            rig.publish(socket, [frames(0, stored([1, 2], range(8))), frames(1, stored([3, 4], range(8, 16), 2))])
            rig.monitor.tell(rig.monitor.caches[0], ev.ServerCounted(*counts))
        found = scrape(exporter.url)
        release.set()
        taken = cli(
            "attach", rig.feed.address.endpoint, "--json", "--metrics-port", re.findall(r"\d+", exporter.url)[-1]
        )
    assert (found["requests_total"], found["reported_prompt_tokens_total"]) == (4, 130)
    assert (found["cached_tokens_total predicted"], found["cached_tokens_total reported"]) == (16, 50)
    assert sum(reasons(found).values()) == found["prompt_tokens_total"] - 16
    assert (taken.exit_code, "another --metrics-port" in taken.stderr) == (2, True)


async def test_the_header_has_a_servers_recent_rate_beside_its_total(rig):
    rig.publish(rig.attach(), [frames(0, stored([1], range(4)))])
    for counts in ((1000, 900), (1100, 910)):
        rig.monitor.tell(rig.monitor.caches[0], ev.ServerCounted(*counts))
    async with Screen(InspectorApp(rig.monitor)).open((80, 24)) as d:
        assert "hit rate 83% (the server's, since it began), last 5 min: 10%" in d.text("#header")


@pytest.mark.parametrize("name", ["live/vllm_offload.exchanges", "sessions/pauses"])
async def test_requests_that_are_shown_again_count_once_and_the_header_has_the_latest(rig, name):
    log, feed = read_log([str(DATA / f"{name}.jsonl.gz")], Settings()).in_memory(), LogFeed(rig.monitor, "log")
    totals = []
    for _ in range(2):
        feed.live.start_over(None, has_shown=False)
        feed._has_begun, feed._deciding = False, []
        feed.add(log)
        while rig.monitor.pump():
            pass
        totals.append(feed.live.watched.totals.read())
    assert totals[0] == totals[1] and totals[0][0].requests == len(list(log.all_requests()))
    async with Screen(InspectorApp(rig.monitor)).open((80, 24)) as d:
        assert re.search(r"hit rate \d+%.*, last \d+: \d+%", d.text("#header"))
