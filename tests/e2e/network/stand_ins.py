"""Builds a pip index or an apt repository in the current directory, and serves it until stdin ends."""

import compileall
import ensurepip
import hashlib
import ssl
import subprocess
import sys
import sysconfig
import tarfile
import threading
import zipfile
from http.server import SimpleHTTPRequestHandler
from pathlib import Path
from py_compile import PycInvalidationMode
from socketserver import ThreadingTCPServer


class Quiet(SimpleHTTPRequestHandler):
    def log_message(self, format: str, *args: object) -> None:
        pass


def write(path: str, text: str) -> Path:
    file = Path(path)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    return file


def run(command: str) -> None:
    subprocess.run(command.split(), check=True, capture_output=True)


def pack_pip() -> None:
    """The guest has no pip, so it gets this machine's, compiled here because that is quicker."""
    places = [
        Path(ensurepip.__file__).parent / "_bundled",
        sysconfig.get_config_var("WHEEL_PKG_DIR"),
    ]
    wheel = next(wheel for place in places if place for wheel in Path(place).glob("pip-*.whl"))
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(".")
    compileall.compile_dir("pip", quiet=2, invalidation_mode=PycInvalidationMode.UNCHECKED_HASH)
    with tarfile.open("pip.tar", "w") as tar:
        tar.add("pip")


def pip_index() -> ThreadingTCPServer:
    pack_pip()
    name = "greeting-1.0-py3-none-any.whl"
    page = write("simple/greeting/index.html", f'<!DOCTYPE html><a href="{name}">{name}</a>')
    files = {
        "greeting.py": 'TEXT = "hello from pip"\n',
        "greeting-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n",
        "greeting-1.0.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "greeting-1.0.dist-info/RECORD": "",
    }
    with zipfile.ZipFile(page.with_name(name), "w") as wheel:
        for path, text in files.items():
            wheel.writestr(path, text)
    run(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=index.test"
        " -addext subjectAltName=DNS:index.test -keyout key.pem -out certificate.pem"
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("certificate.pem", "key.pem")
    server = ThreadingTCPServer(("", 443), Quiet)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    return server


def apt_repository() -> ThreadingTCPServer:
    control = "Package: greeting\nVersion: 1.0\nArchitecture: all\nMaintainer: Nobody\nDescription: Greets\n"
    write("package/DEBIAN/control", control).parent.chmod(0o755)
    write("package/usr/bin/greeting", "#!/bin/sh\necho hello from apt\n").chmod(0o755)
    Path("apt").mkdir()
    run("dpkg-deb -Zgzip --build package apt/greeting.deb")
    deb = Path("apt/greeting.deb").read_bytes()
    digest = hashlib.sha256(deb).hexdigest()
    write(
        "apt/Packages", f"{control}Filename: ./greeting.deb\nSize: {len(deb)}\nSHA256: {digest}\n"
    )
    return ThreadingTCPServer(("", 80), Quiet)


def main() -> None:
    server = {"pip": pip_index, "apt": apt_repository}[sys.argv[1]]()
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print("ready", flush=True)
    sys.stdin.read()


main()
