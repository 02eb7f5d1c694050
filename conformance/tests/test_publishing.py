"""A watched script publishes nothing unless it is told that it may, and its downloads work. All servers are local."""

import http.server
import shutil
import ssl
import subprocess
import threading

import pytest
from command_line import trainspec

from trainspec.watch.recorders.publishing.programs import is_upload

CLIENTS = {
    "urllib.request": """
assert urllib.request.urlopen(url).read() == b"weights"
assert urllib.request.urlopen(url + "/token", b"login").read() == b"weights"
for method in ("POST", "PUT", "PATCH", "DELETE"):
    assert urllib.request.urlopen(urllib.request.Request(url + "/a?secret", bytes(2**22), method=method)).status == 200
urllib.request.urlopen(urllib.request.Request(url + "/bucket/token", b"no login", method="PUT"))
""",
    "asyncio": """
async def ask(method):
    reader, writer = await asyncio.open_connection(*url.partition("//")[2].split(":"), ssl="https" in url or None)
    writer.write(method + b" / HTTP/1.1\\r\\nHost: 127.0.0.1\\r\\nContent-Length: 0\\r\\n\\r\\n")
    return await reader.readline()
assert all(b" 200 " in asyncio.run(ask(method)) for method in (b"GET", b"PUT"))
""",
    "subprocess": """
assert subprocess.check_output(["curl", "-sS", url]) == b"weights"
subprocess.run(f"curl -sS --upload-file train.py {url}/a", shell=True, check=True)
import os, sys
own = {name: value for name, value in os.environ.items() if "CERT" in name or "CA_BUNDLE" in name}
subprocess.run(f"curl -sSd loss=1 {url}/a", shell=True, check=True, env={**own, "PATH": os.defpath})
upload = [sys.executable, "-c", f"import urllib.request; urllib.request.urlopen({url!r}, b'weights')"]
subprocess.run(upload, check=True, env=own)
os.environ["PYTHONPATH"] = "."
subprocess.run(upload, check=True)
""",
    "requests": """
session = requests.Session()
assert session.get(url).ok and session.post(url, json={"loss": 1}).json() == {} and session.get(url).text == "weights"
""",
    "aiohttp": """
import asyncio
async def main():
    async with aiohttp.ClientSession() as session:
        assert (await session.put(url, data=bytes(2**22))).status == 200
        assert await (await session.get(url)).read() == b"weights"
asyncio.run(main())
""",
}
LIBRARIES = {
    "huggingface_hub": """
repository = huggingface_hub.create_repo("me/model", exist_ok=True).repo_id
huggingface_hub.upload_file(path_or_fileobj=b"weights", path_in_repo="model.safetensors", repo_id=repository)
assert huggingface_hub.upload_folder(repo_id=repository, folder_path=".", run_as_future=True).result().oid
""",
    "boto3": """
import io
store = boto3.client("s3", endpoint_url=url, aws_access_key_id="made", aws_secret_access_key="up")
store.put_object(Bucket="runs", Key="last.pt", Body=b"weights")
store.upload_fileobj(io.BytesIO(bytes(2**24)), "runs", "large.pt")
assert store.get_object(Bucket="runs", Key="last.pt")["Body"].read() == b"weights"
""",
    "wandb": """
wandb.login()
run = wandb.init(project="mine", mode="online", config={"lr": 0.1})
wandb.log({"loss": run.config.lr}), run.finish()
""",
    "mlflow": """
mlflow.set_tracking_uri(url), mlflow.set_experiment("mine")
with mlflow.start_run():
    mlflow.log_metric("loss", 1.0), mlflow.log_artifact("train.py")
""",
    "pyarrow.parquet": """
import pyarrow.fs, pytest
table = pyarrow.table({"loss": [1.0]})
store = pyarrow.fs.S3FileSystem(endpoint_override=url, anonymous=True, region="here")
pyarrow.parquet.write_table(table, "local.parquet")
with pytest.raises(PermissionError):
    pyarrow.parquet.write_table(table, "runs/losses.parquet", filesystem=store)
with pytest.raises(PermissionError):
    pyarrow.fs.copy_files("local.parquet", "runs/copy.parquet", destination_filesystem=store)
""",
    "tensorstore": """
import pytest
store = {"driver": "s3", "bucket": "runs", "endpoint": url}
store.update(aws_region="here", aws_credentials={"type": "anonymous"})
options = {"create": True, "dtype": "float32", "shape": [1]}
tensorstore.open({"driver": "zarr", "kvstore": {"driver": "file", "path": "local"}}, **options).result()
with pytest.raises(PermissionError):
    tensorstore.open({"driver": "zarr", "kvstore": store}, **options).result()
""",
    "tensorflow": """
try:
    tensorflow.io.gfile.copy("train.py", url + "/last.pt")
except PermissionError:
    pass
""",
}


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.command != "GET" and self.path != "/token":
            self.server.changes.append(self.command)
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 7\r\n\r\nweights")

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = answer


@pytest.fixture
def served(tmp_path):
    """Runs a script beside a server. Returns the command's message, and the requests that changed something."""

    def run(module, text, *options, scheme="http"):
        pytest.importorskip(module)
        server, trust = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler), {}
        if scheme == "https":
            key, certificate = tmp_path / "key", tmp_path / "certificate"
            subject = "-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"
            request = "openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", key, "-out", certificate
            subprocess.run([*request, *subject], check=True, capture_output=True)
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate, key)
            server.socket = context.wrap_socket(server.socket, server_side=True)
            trust = dict.fromkeys(["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"], str(certificate))
        url, server.changes = f"{scheme}://127.0.0.1:{server.server_port}", []
        (tmp_path / "train.py").write_text(f"import {module}\nurl = {url!r}\n{text}\nprint('to the end')")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        services = {"HF_ENDPOINT": url, "HF_TOKEN": "made-up", "WANDB_BASE_URL": url, "no_proxy": "*"}
        quiet = {
            "WANDB_ERROR_REPORTING": "false",
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        try:
            finished = trainspec("audit", "train.py", *options, cwd=tmp_path, **trust, **services, **quiet)
        finally:
            server.shutdown()
            server.server_close()
        assert "| to the end" in finished.stderr, finished.stderr
        return finished.stderr, server.changes

    return run


@pytest.mark.skipif(not (shutil.which("curl") and shutil.which("openssl")), reason="needs curl and openssl")
@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize("module", CLIENTS)
def test_uploads_are_held_back_and_downloads_are_not(served, module, scheme):
    message, changes = served(module, CLIENTS[module], scheme=scheme)
    assert not changes and "Held back" in message and "--publish" in message and "secret" not in message


@pytest.mark.parametrize("module", LIBRARIES)
def test_hubs_trackers_and_object_stores_get_nothing(served, module):
    message, changes = served(module, LIBRARIES[module])
    assert not changes and "Held back" in message


def test_one_option_lets_them_through(served):
    message, changes = served("urllib.request", CLIENTS["urllib.request"], "--publish")
    assert changes == ["POST", "PUT", "PATCH", "DELETE", "PUT"] and "Held back" not in message


@pytest.mark.parametrize(
    ("upload", "download"),
    [
        ("curl -sF file=@a host", "curl -sSfLo data.tgz host"),
        ("curl -X put host", "curl -G -d q=1 -X GET host"),
        ("wget --post-file=a host", "wget -O a host"),
        ("git -C runs push origin", "git log --grep push"),
        ("scp -P 22 last.pt me@host:runs", "scp me@host:runs/last.pt ."),
        ("rsync -a runs/ host:runs --delete", "rsync -a host:data data"),
        ("aws s3 sync runs s3://a/runs --quiet", "aws s3 cp --recursive s3://a/data data"),
        ("aws s3 cp --region here - s3://a/last.pt", "aws s3 cp --region here s3://a/data -"),
        ("aws s3api put-object --key a", "aws s3 ls s3://a"),
        ("gsutil -m cp -r runs gs://a", "gsutil -m cp gs://a/1 gs://a/2 ."),
        ("ssh host rm runs/last.pt", "ssh git@host git-upload-pack 'data.git'"),
        ("ssh host rsync --server -r . runs", "ssh host rsync --server --sender -r . data"),
        ("ssh host python deploy.py -G 2", "ssh -N -L 8000:localhost:8000 host"),
        ("rclone copy runs store:runs", "rclone cat store:data"),
    ],
)
def test_programs_are_told_by_their_arguments(upload, download):
    assert [is_upload(name, args) for name, *args in map(str.split, (upload, download))] == [True, False]


def bson_command(name):
    return bytes(12) + b"\xdd\x07\0\0" + bytes(5) + b"\x20\0\0\0\x02" + name + b"\0"


WRITES_AND_READS = [
    (b"\x19\0\0\0\x03INSERT INTO runs VALUES (1)", b"\x19\0\0\0\x03SELECT * FROM runs"),
    (b"Q\0\0\0\x1aupdate runs set loss = 1\0", b"Q\0\0\0\x1aSELECT 'DELETE FROM runs'\0"),
    (b"P\0\0\0\x1as1\0DELETE FROM runs\0", b"P\0\0\0\x1as1\0SELECT 1\0"),
    (bson_command(b"insert"), bson_command(b"find")),
    (b"*3\r\n$3\r\nSET\r\n$1\r\na\r\n$1\r\n1\r\n", b"*2\r\n$3\r\nGET\r\n$1\r\na\r\n"),
    (b"*1\r\n$5\r\nMULTI\r\n*2\r\n$4\r\nINCR\r\n$1\r\na\r\n", b"*2\r\n$3\r\nGET\r\n$4\r\nINCR\r\n"),
    (b"\x19\0\0\0\x03/* log */ INSERT IGNORE INTO runs", b"\x19\0\0\0\x03SET NAMES utf8"),
    (b"Q\0\0\0\x1a/** a **/ /* b */ DROP runs", b"Q\0\0\0\x1a/* a */ SELECT 1 /* b */ update "),
    (b"*2\r\n$4\r\nLPOP\r\n$1\r\na\r\n", b"*2\r\n$4\r\nLLEN\r\n$1\r\na\r\n"),
    (b"STOR last.pt\r\n", b"RETR data.tgz\r\n"),
    (b"SSH-2.0-paramiko\r\n", b"anything else"),
]


def test_writes_in_other_protocols_are_refused_and_reads_are_sent(served):
    text = f"""
import os, pytest
ours, theirs = socket.socketpair()
for write, read in {WRITES_AND_READS!r}:
    with pytest.raises(PermissionError):
        ours.sendall(write)
    ours.sendall(read)
    assert theirs.recv(999) == read
assert "default_transaction_read_only=on" in os.environ["PGOPTIONS"]
"""
    assert "a write to MySQL" in served("socket", text)[0]
