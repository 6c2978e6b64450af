"""A server's URL, its key and its model's name, as operators give them."""

import pytest

from kvrelay.common.errors import ConfigError
from kvrelay.router.workers.http.expected_model import ExpectedModel
from kvrelay.router.workers.http.key import ServerKey
from kvrelay.router.workers.http.url import ServerUrl, parse_worker_address


def test_each_server_behind_a_name_has_its_own_event_sockets():
    url = ServerUrl.parse(
        "https://Pods.test/v1/?kv_events=tcp://*:5557&replay=tcp://pods.test:5558"
    )
    pod = url.at("::1")
    assert (str(pod), pod.dns_name) == ("https://[::1]:443", "pods.test")
    assert (pod.kv_events, pod.replay) == (("::1", 5557), ("::1", 5558))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("http://me:secret@a.test:1", "cannot hold a key"),
        ("http://a.test:1?api_key=secret", "takes only kv_events, replay, model"),
        ("http://a.test:1?model=a&model=secret", "at most once"),
        ("http://a.test:1/secret", "cannot have a path"),
        ("grpc://secret:1", "must start with http://"),
        ("http://a.test:1?kv_events=ipc://secret", "kv_events .* must be tcp://HOST:PORT"),
        ("http://a.test:1?replay=tcp://secret:2", "needs kv_events"),
        ("http://a.test:secret", "port"),
        ("http://a.test:1?model=" + "secret" * 400, "at most 2048"),
    ],
    ids=lambda text: text[:30],
)
def test_a_wrong_url_is_refused_without_being_repeated(text, message):
    with pytest.raises(ValueError, match=message) as error:
        parse_worker_address("decode", text)
    assert "secret" not in str(error.value)


def test_a_server_cannot_be_a_prefill_worker():
    with pytest.raises(ValueError, match="only be a decode worker"):
        parse_worker_address("prefill", "http://a.test:1")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_key_file_may_come_from_any_editor(tmp_path, encoding):
    (path := tmp_path / "key").write_bytes("sk-1\r\n".encode(encoding))
    assert ServerKey("from-the-environment", str(path)).read() == "sk-1"


def test_a_damaged_key_file_stops_a_start_but_not_a_running_router(tmp_path):
    (path := tmp_path / "key").write_text("sk-1")
    key = ServerKey(None, str(path))
    path.write_text("sk-2\nsk-3")
    assert key.read() == "sk-1"
    with pytest.raises(ConfigError, match="must hold one key"):
        ServerKey(None, str(path))


@pytest.mark.parametrize(
    ("path", "is_same"),
    [
        ("/models/qwen3-8b/", True),
        ("/cache/hub/models--Qwen--Qwen3-8B/snapshots/0a1b", True),
        ("Qwen/Qwen3-8B-AWQ", True),
        (r"C:\models\Qwen3-8B-UD-Q4_K_XL-00001-of-00002.gguf", True),
        ("Qwen/Qwen3-8B-Base", False),
        ("Qwen/Qwen3-4B", False),
        ("/Qwen3-8B/fine-tuned", False),
    ],
)
def test_a_model_is_known_by_its_name_in_any_folder_and_format(path, is_same):
    assert ExpectedModel("Qwen/Qwen3-8B", 1, 1, (), str, None).has_name(path) == is_same
