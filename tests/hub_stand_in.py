"""A stand-in for the Hub on loopback: repositories, commits, and downloads by revision."""

import base64
import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

TOKEN = "hf_" + "t" * 34


class Repo:
    def __init__(self, private):
        self.private, self.commits, self.titles = private, {}, {}
        self.commit({})

    def commit(self, files, title=""):
        self.head, self.files = hashlib.sha1(repr((len(self.commits), files)).encode()).hexdigest(), files
        self.commits[self.head], self.titles[self.head] = files, title


def put(hub, name, folder=None, **extra):
    """A commit that someone else makes."""
    repo = hub.repos.setdefault(name, Repo(False))
    repo.commit({path.name: path.read_bytes() for path in (folder.iterdir() if folder else ())} | extra)
    return repo.head


def metadata(name, data):
    large = {"size": len(data), "sha256": hashlib.sha256(data).hexdigest(), "pointerSize": 130}
    return {"blobId": hashlib.sha1(data).hexdigest(), "lfs": large if name.endswith(".safetensors") else None}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def do_POST(self):
        body, path = self.rfile.read(int(self.headers["Content-Length"])), urlparse(self.path).path
        repos, url = self.server.repos, self.server.url
        if path == "/api/validate-yaml":
            if re.search(r"^base_model: /", json.loads(body)["content"], re.MULTILINE):
                return self.reply({"errors": [{"message": '"base_model" is not a model id'}]}, 400)
            return self.reply({})
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.reply({"error": "Invalid credentials"}, 401)
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked.get('organization') or 'me'}/{asked['name']}"
            status = 409 if name in repos else 200
            repos.setdefault(name, Repo(asked.get("private") or asked.get("visibility") == "private"))
            return self.reply({"url": f"{url}/{name}"}, status)
        name, action = re.match(r"/api/models/([^/]+/[^/]+)/([\w-]+)", path).groups()
        if action == "preupload":
            files = json.loads(body)["files"]
            return self.reply({"files": [{**file, "uploadMode": "regular", "shouldIgnore": False} for file in files]})
        files = dict(repos[name].files)
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "header" and line["value"].get("parentCommit", repos[name].head) != repos[name].head:
                return self.reply({"error": "A commit has happened since"}, 412)
            if line["key"] == "header":
                title = line["value"]["summary"]
            elif line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del files[line["value"]["path"]]
        repos[name].commit(files, title)
        return self.reply({"commitUrl": f"{url}/{name}/commit/{repos[name].head}", "commitOid": repos[name].head})

    def do_GET(self):
        if self.path == "/api/whoami-v2":
            return self.reply({"name": "me"})
        route = r"(/api/models)?/([^/]+/[^/]+)(?:/(resolve|revision|tree|commits)/([^/]+)/?(.*))?"
        found = re.fullmatch(route, unquote(urlparse(self.path).path))
        if not found or found[2] not in self.server.repos:
            return self.reply({}, 404, X_Error_Code="RepoNotFound")
        _, name, action, revision, file = found.groups()
        repo = self.server.repos[name]
        commit = repo.head if revision in (None, "main") else revision
        files = repo.commits[commit]
        if action in (None, "revision"):
            siblings = [{"rfilename": each} for each in files]
            for each in siblings if "blobs=true" in self.path.lower() else ():
                each |= metadata(each["rfilename"], files[each["rfilename"]])
            return self.reply({"id": name, "sha": commit, "private": repo.private, "siblings": siblings})
        if action == "commits":
            about = {"authors": [], "date": "2026-01-01T00:00:00.000Z", "message": ""}
            return self.reply([{"id": each, "title": repo.titles[each], **about} for each in reversed(repo.commits)])
        oid = {each: hashlib.sha1(data).hexdigest() for each, data in files.items() if each.startswith(file)}
        if action == "tree" and (oid or not file):
            return self.reply([{"type": "file", "path": f, "size": len(files[f]), "oid": oid[f]} for f in oid])
        if file not in files:
            return self.reply({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        if self.server.has_ranges and (span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")):
            return self.reply(files[file][int(span[1]) : int(span[2]) + 1], 206)
        return self.reply(files[file], ETag=f'"{oid[file]}"', X_Repo_Commit=commit)

    do_HEAD = do_GET  # noqa: N815


@contextlib.contextmanager
def serve():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.repos, server.url, server.has_ranges = {}, f"http://127.0.0.1:{server.server_port}", True
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
