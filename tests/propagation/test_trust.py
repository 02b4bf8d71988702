import pytest

import bagtag
from bagtag import runtime
from bagtag.settings import SettingError, Settings


@pytest.mark.parametrize(
    ("setting", "host", "trusted"),
    [
        ("", "localhost", False),
        ("*.internal", "x.internal", True),
        ("*.internal", "a.b.internal", True),
        ("*.internal", "X.INTERNAL.", True),
        ("*.internal", "x.internal.example", False),
        ("*.internal", "notinternal", False),
        ("*.internal", "internal", False),
        ("*.internal", None, False),
        (".internal", "x.internal", True),
        ("api.example.com", "evil-api.example.com", False),
        ("api.example.com", "x.api.example.com", False),
        (" API.Example.com:8443 , other ", "api.example.com", True),
        ("a b;c", "c", True),
        ("https://api.example.com/v1", "api.example.com", True),
        ("*.Internal:8080", "x.internal", True),
        ("localhost", "127.0.0.1", False),
        ("10.0.0.7:80", "10.0.0.7", True),
        ("[::1]:8000", "0:0:0:0:0:0:0:1", True),
        ("::1", "[::1]", True),
        ("bücher.example", "xn--bcher-kva.example", True),
        ("*", "anything.example", True),
    ],
)
def test_patterns_match_whole_labels(monkeypatch, setting, host, trusted):
    monkeypatch.setenv("BAGTAG_TRUSTED_HOSTS", setting)
    assert Settings().trust.is_trusted(host) is trusted


@pytest.mark.parametrize("entry", ["*internal", "api.*", "a.*.com", "10.0.0.0/8", "*.", "https://*", "[x"])
def test_what_is_not_a_host_is_refused(monkeypatch, entry):
    monkeypatch.setenv("BAGTAG_TRUSTED_HOSTS", f"localhost,{entry}")
    with pytest.raises(SettingError, match=r"BAGTAG_TRUSTED_HOSTS has .* not a host"):
        bagtag.setup()


def test_the_inbound_setting_is_checked(monkeypatch):
    monkeypatch.setenv("BAGTAG_TRUST_INBOUND", "maybe")
    with pytest.raises(SettingError, match="BAGTAG_TRUST_INBOUND"):
        bagtag.setup()


def test_given_hosts_outrank_the_variable_until_reset(monkeypatch):
    monkeypatch.setenv("BAGTAG_TRUSTED_HOSTS", "from-variable")
    bagtag.setup(trusted_hosts=["A.example", "b.example"])
    bagtag.setup()
    assert runtime.current.settings.trust.hosts == ("a.example", "b.example")
    bagtag.shutdown()
    assert runtime.current.settings.trust.hosts == ("from-variable",)
