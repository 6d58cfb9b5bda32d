"""Who may do what: tokens, presigned URLs, forms and chunked bodies."""

import hashlib
import os
import time
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

from harness import ENDPOINT, MIB, Case, OnBucket, Signer, client, coppice, post, send, signed

VERSIONS = (client(signature_version="s3v4"), client(signature_version="s3"))


class Signatures(Case):
    def test_a_token_reaches_its_own_volume_and_nothing_else(self):
        other, token = self.new_bucket(), coppice("token", "create", self.name)
        other.put_object(Key="secret")
        own = OnBucket(client(token), self.name)
        own.put_object(Key="k")
        self.assertEqual(
            [bucket["Name"] for bucket in own.s3.list_buckets()["Buckets"]], [self.name]
        )
        for bucket in (other.bucket, "absent"):
            self.refused(403, "AccessDenied", own.s3.get_object, Bucket=bucket, Key="secret")
            self.refused(
                403, "AccessDenied", own.copy_object, Key="k", CopySource=f"{bucket}/secret"
            )
            self.refused(403, "AccessDenied", own.s3.create_bucket, Bucket=bucket)
        lock = {"ObjectLockEnabled": "Enabled"}
        self.refused(
            403, "AccessDenied", own.put_object_lock_configuration, ObjectLockConfiguration=lock
        )

        reader = OnBucket(client(coppice("token", "create", self.name, "--read-only")), self.name)
        reader.head_object(Key="k")
        for change in (reader.put_object, reader.delete_object, reader.create_multipart_upload):
            self.refused(403, "AccessDenied", change, Key="k")
        self.refused(
            403, "SignatureDoesNotMatch", client({**token, "secret_access_key": "x"}).list_buckets
        )
        coppice("token", "revoke", token["id"])
        self.refused(403, "InvalidAccessKeyId", own.get_object, Key="k")
        self.answered(403, "AccessDenied", send("GET", f"{ENDPOINT}/{self.name}/k"))

    def test_a_bucket_in_the_host_name(self):
        self.b.put_object(Key="d/k", Body=b"x")
        for domain in ("localhost", "s3.example"):
            host = {"Host": f"{self.name}.{domain}:{urlsplit(ENDPOINT).port}"}
            self.assertEqual(signed("GET", "/d/k", headers=host)[::2], (200, b"x"))

    def test_presigned_urls(self):
        kind = {"Content-Type": "text/plain"}
        for s3 in VERSIONS:

            def url(operation, seconds=60, s3=s3, **more):
                return s3.generate_presigned_url(
                    operation, {"Bucket": self.name, "Key": "k", **more}, seconds
                )

            put = url("put_object", ContentType="text/plain")
            self.assertEqual(send("PUT", put, b"x", kind)[0], 200)
            for more, headers in (
                ("", {"x-amz-copy-source": f"{self.name}/k"}),
                ("&legal-hold", {}),
                ("&tagging&tagging", {}),
            ):
                self.assertIn(send("PUT", put + more, b"", {**kind, **headers})[0], (400, 403))
            self.assertEqual(send("GET", url("get_object"))[::2], (200, b"x"))
            brief = url("get_object", 1)
            time.sleep(2)
            self.answered(403, "AccessDenied", send("GET", brief))
            self.answered(
                400, "AuthorizationQueryParametersError", send("GET", url("get_object", 8 * 86400))
            )

    def test_headers_that_travel_in_a_url(self):
        put = {"Bucket": self.name, "Key": "k", "Metadata": {"a": "b c"}, "ContentType": "a/b"}
        url, kind = VERSIONS[1].generate_presigned_url("put_object", put), {"Content-Type": "a/b"}
        self.assertEqual(send("PUT", url, b"x", kind)[0], 200)
        self.answered(403, "SignatureDoesNotMatch", send("PUT", url + "&x-amz-meta-d=e", b"", kind))
        self.assertEqual(self.b.head_object(Key="k")["Metadata"], {"a": "b c"})

    def test_a_content_type_that_is_given_twice(self):
        url = urlsplit(
            VERSIONS[1].generate_presigned_url("put_object", {"Bucket": self.name, "Key": "k"})
        )
        with closing(HTTPConnection(url.netloc)) as connection:
            connection.putrequest("PUT", f"{url.path}?{url.query}")
            for name, value in [("Content-Length", "0"), *[("Content-Type", "text/html")] * 2]:
                connection.putheader(name, value)
            connection.endheaders()
            reply = connection.getresponse()
            self.answered(400, "InvalidRequest", (reply.status, None, reply.read()))

    def test_a_signature_that_is_dated_by_date(self):
        request = Signer().sign("GET", f"/{self.name}", None, {"Date": "replaced by the signer"})
        headers = dict(request.headers)
        self.assertNotIn("X-Amz-Date", headers)
        self.assertEqual(send("GET", request.url, None, headers)[0], 200)
        for changes in ({"Date": "never"}, {"Authorization": ""}):
            self.answered(403, "AccessDenied", send("GET", request.url, None, headers | changes))

    def test_a_long_file_name_is_refused_before_it_is_expanded(self):
        form = {"url": f"{ENDPOINT}/{self.name}", "fields": {"key": "${filename}" * 1000}}
        self.answered(400, "InvalidArgument", post(form, b"x", file_name="n" * 256))

    def test_a_header_that_is_not_signed(self):
        request = Signer().sign("PUT", f"/{self.name}/k", b"")
        self.answered(
            403,
            "AccessDenied",
            send("PUT", request.url, b"", {**request.headers, "x-amz-meta-a": "b"}),
        )

    def test_forms(self):
        file = os.urandom(2 * MIB) + b"\r\n--edg"
        for s3 in VERSIONS:
            sizes = [["content-length-range", 1, len(file)]]
            form = s3.generate_presigned_post(self.name, "up/${filename}", Conditions=sizes)
            self.assertEqual(post(form, file)[0], 204)
            self.answered(400, "EntityTooLarge", post(form, file + b"x"))
            self.answered(400, "EntityTooSmall", post(form, b""))
            self.answered(403, "AccessDenied", post(form, b"x", key="elsewhere"))
            self.answered(403, "AccessDenied", post(form, b"x", **{"x-amz-meta-extra": "1"}))
            self.answered(
                403,
                "AccessDenied",
                post({**form, "url": f"{ENDPOINT}/{self.new_bucket().bucket}"}, b"x"),
            )
            self.answered(403, "SignatureDoesNotMatch", post(form, b"x", policy="e30="))
            self.answered(
                403,
                "AccessDenied",
                post(s3.generate_presigned_post(self.name, "k", ExpiresIn=-5), b"x"),
            )
            self.assertTrue((self.keys(), self.read("up/a;b.txt")) == (["up/a;b.txt"], file))
        self.answered(403, "AccessDenied", post({**form, "fields": {"key": "k"}}, b"x"))

    def test_unsigned_chunks_with_a_trailer(self):
        def put(body, length):
            headers = {
                "x-amz-trailer": "x-amz-checksum-sha1",
                "x-amz-decoded-content-length": str(length),
            }
            return signed(
                "PUT", f"/{self.name}/k", body, headers, "STREAMING-UNSIGNED-PAYLOAD-TRAILER"
            )

        trailer = b"0\r\nx-amz-checksum-sha1:qvTGHdzF6KLavt4PO0gs2a6pQ00=\r\n\r\n"
        self.assertEqual(put(b"2\r\nhe\r\n3\r\nllo\r\n" + trailer, 5)[0], 200)
        self.answered(400, "BadDigest", put(b"5\r\njello\r\n" + trailer, 5))
        self.answered(400, "MalformedTrailerError", put(b"5\r\njello\r\n0\r\n\r\n", 5))
        self.answered(400, "IncompleteBody", put(b"2\r\nhe\r\n", 5))
        self.assertEqual(self.read("k"), b"hello")

    def test_signed_chunks(self):
        def put(chunks, spoil=lambda body: body):
            signer = Signer("STREAMING-AWS4-HMAC-SHA256-PAYLOAD")
            headers = {
                "x-amz-decoded-content-length": str(sum(map(len, chunks))),
                "content-encoding": "aws-chunked",
            }
            request = signer.sign("PUT", f"/{self.name}/k", None, headers)
            signature, body = request.headers["Authorization"][-64:], b""
            for chunk in [*chunks, b""]:
                lines = [
                    "AWS4-HMAC-SHA256-PAYLOAD",
                    request.context["timestamp"],
                    signer.credential_scope(request),
                ]
                lines += [
                    signature,
                    hashlib.sha256().hexdigest(),
                    hashlib.sha256(chunk).hexdigest(),
                ]
                signature = signer.signature("\n".join(lines), request)
                body += f"{len(chunk):x};chunk-signature={signature}\r\n".encode() + chunk + b"\r\n"
            return send("PUT", request.url, spoil(body), dict(request.headers))

        self.assertEqual(put([b"he", b"llo"])[0], 200)
        self.answered(
            403, "SignatureDoesNotMatch", put([b"xyz"], lambda body: body.replace(b"xyz", b"zyx"))
        )
        self.answered(400, "InvalidChunkSizeError", put([bytes(9 * MIB)]))
        self.assertEqual(self.read("k"), b"hello")
        self.assertNotIn("ContentEncoding", self.b.head_object(Key="k"))
