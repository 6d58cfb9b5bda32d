"""What the S3 tests share. The environment names the gateway and holds an admin's keys."""

import json
import os
import subprocess
import unittest
import urllib.error
import urllib.request
import uuid

import boto3
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.credentials import Credentials
from botocore.exceptions import ClientError

ENDPOINT = os.environ["AWS_ENDPOINT_URL"]
MIB = 1 << 20


def coppice(*arguments):
    command = [os.environ["COPPICE"], "--json", *arguments]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def client(token=None, **config):
    keys = {f"aws_{name}": token[name] for name in ("access_key_id", "secret_access_key") if token}
    return boto3.client("s3", config=Config(retries={"total_max_attempts": 1}, **config), **keys)


def send(method, url, body=None, headers=None):
    """The status, headers and body of the reply."""
    request = urllib.request.Request(url, body, headers or {}, method=method)
    try:
        with urllib.request.urlopen(request) as reply:
            return reply.status, reply.headers, reply.read()
    except urllib.error.HTTPError as reply:
        return reply.status, reply.headers, reply.read()


class Signer(S3SigV4Auth):
    """Signs with the payload hash that it is given."""

    def __init__(self, payload_hash=None):
        keys = Credentials(os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"])
        super().__init__(keys, "s3", "us-east-1")
        self.payload_hash = payload_hash

    def payload(self, request):
        return self.payload_hash or super().payload(request)

    def sign(self, method, path, body=None, headers=None):
        request = AWSRequest(method, ENDPOINT + path, headers, body)
        self.add_auth(request)
        return request


def signed(method, path, body=None, headers=None, payload_hash=None):
    request = Signer(payload_hash).sign(method, path, body, headers)
    return send(method, request.url, body, dict(request.headers))


def post(form, file, file_name="a;b.txt", **changes):
    fields = [(name, "", value.encode()) for name, value in {**form["fields"], **changes}.items()]
    body = b"".join(
        f'--edge\r\nContent-Disposition: form-data; name="{name}"{more}\r\n\r\n'.encode()
        + value
        + b"\r\n"
        for name, more, value in [*fields, ("file", f'; filename="{file_name}"', file)]
    )
    return send(
        "POST",
        form["url"],
        body + b"--edge--\r\n",
        {"Content-Type": "multipart/form-data; boundary=edge"},
    )


class OnBucket:
    """A client whose calls all name one bucket."""

    def __init__(self, s3, bucket):
        self.s3, self.bucket = s3, bucket

    def __getattr__(self, name):
        return lambda **arguments: getattr(self.s3, name)(Bucket=self.bucket, **arguments)


class Case(unittest.TestCase):
    s3 = client()

    def setUp(self):
        self.b = self.new_bucket()
        self.name = self.b.bucket

    def new_bucket(self, **options):
        bucket = OnBucket(self.s3, f"test-{uuid.uuid4().hex[:12]}")
        bucket.create_bucket(**options)
        return bucket

    def read(self, key, **arguments):
        return self.b.get_object(Key=key, **arguments)["Body"].read()

    def keys(self, **arguments):
        return [entry["Key"] for entry in self.b.list_objects_v2(**arguments).get("Contents", [])]

    def refused(self, status, code, call, **arguments):
        with self.assertRaises(ClientError) as caught:
            call(**arguments)
        reply = caught.exception.response
        found = reply["ResponseMetadata"]["HTTPStatusCode"], reply["Error"]["Code"]
        self.assertEqual(found, (status, code), reply["Error"])
        return reply["ResponseMetadata"]["HTTPHeaders"]

    def answered(self, status, code, reply):
        self.assertEqual(reply[0], status, reply[2])
        self.assertIn(f"<Code>{code}</Code>", reply[2].decode())
