"""Logs that are honest but incomplete, and ones that were made to look complete."""

import json
import os
import shutil

import pytest

from sealgate.audit import Period, audit_logs
from sealgate.audit.export import export_archive
from sealgate.audit.report import make_report
from sealgate.errors import InputError
from sealgate.protocol.records import Answered
from tests.support.audit_damage import (
    audit,
    leave_out,
    located,
    records_of,
    rewrite,
    roll_back,
    run_command,
    unpacked,
)
from tests.support.audit_history import DAY, HOUR, START, History


@pytest.fixture
def history(tmp_path):
    with History(tmp_path / "history") as history:
        history.acme = history.log_dir / "main" / "acme"
        yield history


def exported(history, period, name="a.tar", customer="acme"):
    out = history.folder.parent / name
    export_archive([history.folder], history.key, out, customer=customer, period=period, allow_simulated=True)
    return out


def page_of(history, *paths, **options):
    return make_report(paths, history.key, allow_simulated=True, **options)[1]


def test_a_copy_whose_first_decision_was_never_written_is_not_checked(history):
    history.boot("acme").ask()
    server = history.boot("acme")
    history.copy_of(server, "main", create=True).add(0, server.log.lines_from(0, 1 << 20))
    for path in (history.log_dir, history.folder):
        result = audit(history, path)
        assert result.findings == ()
        assert any("1 server log that" in gap for gap in result.not_checked)
    assert audit(history, exported(history, Period())).findings == ()
    server.serve(1)
    assert "audit.unvouched" in audit(history).finding_counts


def test_a_public_model_that_never_came_to_a_decision_is_not_checked(history):
    server = history.boot(None)
    assert audit_logs([server.folder], None, allow_simulated=True).findings == ()


def test_logs_that_anyone_could_write_do_not_pass_under_the_brokers_key(history, tmp_path):
    server = history.boot(None)
    server.ask()
    assert located(audit(history, server.folder)) == [("audit.unvouched", server.folder, None)]
    folder = unpacked(exported(history, Period(), customer=None), tmp_path / "unpacked")
    manifest = json.loads((folder / "export.json").read_text())
    (folder / "export.json").write_text(json.dumps(manifest | {"customer": "acme"}))
    assert "audit.excerpt" in audit_logs([folder], None, allow_simulated=True).finding_counts


def test_an_archive_does_not_pass_for_more_than_its_period(history):
    server = history.boot("acme")
    server.ask()
    archive = exported(history, Period(START, START + HOUR))
    assert audit(history, archive, period=Period(START + 1, START + HOUR)).verdict == "ok"
    for period in (Period(START - 1), Period(START, START + DAY)):
        with pytest.raises(InputError, match="covers only"):
            audit(history, archive, period=period)


def test_the_hosts_clock_excuses_no_gap_or_cut_in_an_archive(history, tmp_path):
    server = history.boot("acme", clock_error=400 * DAY)
    server.ask()
    server.run(2)
    archive, name = exported(history, Period(START - HOUR, START + 1000)), f"server/{server.id}"
    assert audit(history, archive).findings == ()
    folder = unpacked(archive, tmp_path / "gap")
    for _ in records_of(folder / name)[1:-1]:
        leave_out(folder, name, server.folder, 2)
    assert located(audit(history, folder)) == [("audit.excerpt", folder / name, 2)]
    rewrite(folder / name, lambda lines: lines[:1])
    assert located(audit(history, folder)) == [("log.cut", folder / name, 2)]


def test_a_log_with_no_answer_is_exported_whole(history):
    server = history.boot("acme", clock_error=400 * DAY)
    record = server.record
    server.record = lambda kind, **fields: kind is Answered or record(kind, **fields)
    server.ask()
    server.ask()
    assert audit(history, exported(history, Period(START, START + HOUR))).findings == ()


def test_a_boot_from_before_the_period_cannot_go_missing(history):
    server = history.boot("acme", lease="boot")
    server.ask()
    server.serve(5, DAY)
    server.shut_down()
    shutil.rmtree(history.acme / "servers")
    result = audit(history, history.log_dir, period=Period(START + HOUR))
    assert located(result) == [("audit.missing-log", history.acme, 2)]


def test_a_grant_to_a_server_that_sent_no_log_is_stated(history, monkeypatch):
    server = history.boot("acme")
    monkeypatch.setattr(history, "copy_of", lambda *_, **__: None)
    server.ask()
    assert any("1 server that got a grant" in gap for gap in audit(history, history.log_dir).not_checked)


def test_an_older_folder_does_not_hide_the_later_records_of_an_archive(history, tmp_path):
    server = history.boot("acme")
    for _ in range(4):
        server.ask(outage=True)
    history.wait(DAY)
    server.ask(outage=True)
    older = shutil.copytree(history.log_dir, tmp_path / "older")
    roll_back(older / "main" / "acme", 5)
    shutil.rmtree(server.folder)
    assert audit(history, older, exported(history, Period(START + HOUR))).replays["excused"] == 2


def test_a_linked_folder_is_named_and_a_pipe_is_not_read(history, tmp_path):
    history.boot("acme").ask()
    history.boot("globex").ask()
    globex = history.log_dir / "main" / "globex"
    globex.symlink_to(globex.rename(tmp_path / "elsewhere"))
    assert any(str(globex) in gap for gap in audit(history, history.log_dir).not_checked)
    assert not any("link" in gap for gap in audit(history, history.log_dir, globex).not_checked)
    for path in (history.acme / "checkpoint", next(history.acme.rglob("*.gz"))):
        path.unlink()
        os.mkfifo(path)
    assert audit(history, history.log_dir).finding_counts.keys() == {"log.checkpoint", "log.blob"}


def test_a_linked_replica_is_not_left_out_of_a_customers_report_or_an_archive(history, tmp_path):
    server = history.boot("acme")
    server.ask()
    server.ask("second")
    link, archive = history.log_dir / "second", tmp_path / "out.tar"
    link.symlink_to(link.rename(tmp_path / "other disk"))
    with pytest.raises(InputError, match="second is a link"):
        page_of(history, history.log_dir, customer="acme")
    with pytest.raises(InputError, match="second is a link"):
        export_archive([history.log_dir], None, archive, customer=None, period=Period(), allow_simulated=True)
    assert "2 decisions came out the same" in page_of(history, history.log_dir, link, customer="acme")


@pytest.mark.parametrize("requests", [1, 2])  # only after the second does the copy name its customer
def test_a_linked_folder_of_servers_is_exported_once_it_is_given(history, tmp_path, requests):
    server = history.boot("acme")
    for _ in range(requests):
        server.ask()

    def export(name, *paths):
        options = {"customer": "acme", "period": Period(), "allow_simulated": True}
        return export_archive([history.log_dir, *paths], history.key, tmp_path / name, **options)

    whole, link = export("whole.tar"), history.log_dir / "main" / "acme" / "servers"
    link.symlink_to(link.rename(tmp_path / "servers"))
    with pytest.raises(InputError, match="servers is a link"):
        export("partial.tar")
    assert export("linked.tar", link) == whole


def test_a_replica_may_be_called_servers(history):
    history.boot("acme").ask("servers")
    assert "1 decision came out the same" in page_of(history, history.log_dir, customer="acme")


def test_no_verdict_claims_decisions_that_were_not_given(history):
    server = history.boot("acme")
    server.ask()
    server.run(1, "spare")
    server.run(1)
    code, output = run_command("verify", server.folder, "--key", history.key_file, "--allow-simulated")
    assert (code, "decisions follow" in output) == (0, False)
    verdict = page_of(history, history.log_dir / "main").partition("</section>")[0]
    assert "For 1 more, the broker's records were not given" in verdict


def test_an_earlier_checkpoint_vouches_only_for_what_came_before_it(history):
    server = history.boot("acme")
    server.ask()
    assert "which takes an earlier checkpoint" in page_of(history, history.folder)
    page = page_of(history, history.folder, since=[history.acme / "checkpoint"])
    assert "records that no earlier checkpoint covers" in page
