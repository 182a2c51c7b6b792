"""Tiny wheels and sdists, and a package index on 127.0.0.1 that serves them well or badly."""

import base64
import contextlib
import http.server
import io
import tarfile
import threading
import zipfile

from harness.suite.loading import Package
from harness.targets.index import Index
from harness.targets.install import Installer
from harness.targets.spec import parse_target

USER, PASSWORD = "someone", "hunter2"


def install(target, package="toy", bindings=(), **index):
    return Installer(Package(package, bindings), Index(**index)).install(parse_target(str(target)))


def wheel(folder, version, code="", name="toy", tag="py3-none-any", metadata="", files=()):
    info = f"{name}-{version}.dist-info"
    contents = {
        f"{name}/__init__.py": code,
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{metadata}",
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
        f"{info}/RECORD": "",
        **dict(files),
    }
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path := folder / f"{name}-{version}-{tag}.whl", "w") as archive:
        for member, text in contents.items():
            archive.writestr(member, text)
    return path


def project(folder, version, before=""):
    """It is its own build backend, which is quick and needs no index. `before` runs as the build begins."""
    built = wheel(folder, version).name
    (folder / "pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    )
    (folder / "backend.py").write_text(
        f"import os, shutil\ndef build_wheel(out, *_, **__):\n    {before}\n"
        f"    return os.path.basename(shutil.copy({built!r}, out))\n"
    )
    return folder


def tar(path, members):
    """Each member is a name, with its text or with the kind and the target of a link."""
    with tarfile.open(path, "w:gz") as archive:
        for name, content in members:
            entry = tarfile.TarInfo(name)
            if isinstance(content, tuple):
                entry.type, entry.linkname = content
                archive.addfile(entry)
            else:
                raw = content if isinstance(content, bytes) else content.encode()
                entry.size = len(raw)
                archive.addfile(entry, io.BytesIO(raw))
    return path


def sdist(folder, version, files):
    top, metadata = (
        f"toy-{version}",
        f"Metadata-Version: 2.1\nName: toy\nVersion: {version}\nRequires-Dist: absent\n",
    )
    members = {"PKG-INFO": metadata, **files}
    return tar(folder / f"{top}.tar.gz", [(f"{top}/{name}", content) for name, content in members.items()])


class LocalIndex(http.server.ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        folder.mkdir(exist_ok=True)
        self.folder = folder
        self.host = f"127.0.0.1:{self.server_port}"
        self.private = False
        self.marks = {}
        """Attributes of a file's link, such as data-yanked."""
        self.hashes = {}
        self.faults = {}
        """By a page's or a file's name: an HTTP status, "cut" to hang up halfway, or "empty"."""
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        index, name = self.server, self.path.strip("/").rpartition("/")[2]
        key = "Basic " + base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
        status, body, fault = 200, b"", index.faults.get(name)
        if index.private and self.headers["Authorization"] != key:
            status = 401
        elif isinstance(fault, int):
            status = fault
        elif fault == "empty":
            body = b"<!DOCTYPE html>"
        elif (index.folder / name).is_file():
            body = (index.folder / name).read_bytes()
        elif files := sorted(path.name for path in index.folder.glob(f"{name.replace('-', '_')}-*")):
            urls = {file: f"{file}#sha256={digest}" for file, digest in index.hashes.items()}
            links = [
                f'<a href="/files/{urls.get(file, file)}" {index.marks.get(file, "")}>{file}</a>'
                for file in files
            ]
            body = f"<!DOCTYPE html>{''.join(links)}".encode()
        else:
            status = 404
        self.send_response(status)
        self.send_header(
            "Content-Type", "text/html" if self.path.endswith("/") else "application/octet-stream"
        )
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)

    def log_message(self, *_):
        pass
