"""A stand-in for the Hub on loopback: repositories, commits, and downloads by revision."""

import base64
import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlparse

TOKEN = "hf_" + "t" * 34


class Repo:
    def __init__(self, private):
        self.private, self.commits = private, {}
        self.commit({})

    def commit(self, files):
        self.head, self.files = hashlib.sha1(repr((len(self.commits), files)).encode()).hexdigest(), files
        self.commits[self.head] = files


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
            return self.reply({})
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.reply({"error": "Invalid credentials"}, 401)
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked.get('organization') or 'me'}/{asked['name']}"
            repos.setdefault(name, Repo(asked.get("private") or asked.get("visibility") == "private"))
            return self.reply({"url": f"{url}/{name}"})
        name, action = re.match(r"/api/models/([^/]+/[^/]+)/([\w-]+)", path).groups()
        if action == "preupload":
            files = json.loads(body)["files"]
            return self.reply({"files": [{**file, "uploadMode": "regular", "shouldIgnore": False} for file in files]})
        files = dict(repos[name].files)
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del files[line["value"]["path"]]
        repos[name].commit(files)
        return self.reply({"commitUrl": f"{url}/{name}/commit/{repos[name].head}", "commitOid": repos[name].head})

    def do_GET(self):
        route = r"(/api/models)?/([^/]+/[^/]+)(?:/(resolve|revision|tree)/([^/]+)/?(.*))?"
        found = re.fullmatch(route, urlparse(self.path).path)
        if not found or found[2] not in self.server.repos:
            return self.reply({}, 404, X_Error_Code="RepoNotFound")
        _, name, action, revision, file = found.groups()
        repo = self.server.repos[name]
        commit = repo.head if revision in (None, "main") else revision
        files = repo.commits[commit]
        if action in (None, "revision"):
            siblings = [{"rfilename": each} for each in files]
            return self.reply({"id": name, "sha": commit, "private": repo.private, "siblings": siblings})
        if action == "tree" and not file:
            oid = {each: hashlib.sha1(data).hexdigest() for each, data in files.items()}
            return self.reply([{"type": "file", "path": f, "size": len(files[f]), "oid": oid[f]} for f in files])
        if file not in files:
            return self.reply({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        return self.reply(files[file], ETag=f'"{hashlib.sha1(files[file]).hexdigest()}"', X_Repo_Commit=commit)

    do_HEAD = do_GET  # noqa: N815


@contextlib.contextmanager
def serve():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.repos, server.url = {}, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
