"""Single objects: bodies, metadata, conditions, checksums, copies and keys."""

import base64
import hashlib
import os
import zlib
from datetime import timedelta

from harness import MIB, Case, post, signed


def encoded(digest):
    return base64.b64encode(digest).decode()


class Objects(Case):
    def test_bodies_around_the_size_of_a_chunk(self):
        for size in (0, 1, MIB - 1, MIB, MIB + 1, 3 * MIB):
            body = os.urandom(size)
            etag = self.b.put_object(Key="k", Body=body)["ETag"]
            self.assertEqual(etag, f'"{hashlib.md5(body).hexdigest()}"')
            self.assertTrue(self.read("k") == body)
        self.assertTrue(self.read("k", Range="bytes=5-2500000") == body[5:2500001])

    def test_headers_and_metadata_come_back(self):
        headers = {
            "CacheControl": "no-cache",
            "ContentDisposition": "inline",
            "ContentEncoding": "gzip",
            "ContentLanguage": "de",
            "ContentType": "text/plain",
            "Metadata": {"a": "b c", "empty": ""},
        }
        self.b.put_object(Key="k", Tagging="x=1&y=", **headers)
        got = self.b.get_object(Key="k")
        self.assertEqual({name: got[name] for name in headers}, headers)
        self.assertEqual((got["TagCount"], got["ServerSideEncryption"]), (2, "AES256"))
        self.assertEqual(
            self.b.head_object(Key="k", ResponseContentType="a/b")["ContentType"], "a/b"
        )
        self.refused(
            400, "MetadataTooLarge", self.b.put_object, Key="k", Metadata={"a": "x" * 2048}
        )

    def test_metadata_that_is_not_ascii(self):
        form = self.s3.generate_presigned_post(
            self.name, "k", {"x-amz-meta-a": "é"}, [{"x-amz-meta-a": "é"}]
        )
        self.assertEqual(post(form, b"")[0], 204)
        self.assertEqual(self.b.head_object(Key="k")["Metadata"], {"a": "=?UTF-8?B?w6k=?="})

    def test_ranges(self):
        self.b.put_object(Key="k", Body=b"0123456789")
        cases = {"2-4": b"234", "7-": b"789", "-2": b"89", "8-99": b"89", "-99": b"0123456789"}
        for wanted, body in {**cases, "5-2": b"0123456789"}.items():
            self.assertEqual(self.read("k", Range=f"bytes={wanted}"), body)
        head = self.b.head_object(Key="k", Range="bytes=2-4")
        self.assertEqual((head["ContentLength"], head["ContentRange"]), (3, "bytes 2-4/10"))
        self.refused(416, "InvalidRange", self.b.get_object, Key="k", Range="bytes=10-")
        stale = {"Range": "bytes=0-0", "If-Range": '"other"'}
        self.assertEqual(signed("GET", f"/{self.name}/k", headers=stale)[::2], (200, b"0123456789"))

    def test_conditional_reads(self):
        etag, get = self.b.put_object(Key="k", Body=b"x")["ETag"], self.b.get_object
        modified = self.b.head_object(Key="k")["LastModified"]
        earlier = modified - timedelta(seconds=1)
        self.assertEqual(self.refused(304, "304", get, Key="k", IfNoneMatch=etag)["etag"], etag)
        self.refused(304, "304", get, Key="k", IfModifiedSince=modified)
        self.refused(412, "PreconditionFailed", get, Key="k", IfMatch='"other"')
        self.refused(412, "PreconditionFailed", get, Key="k", IfUnmodifiedSince=earlier)
        self.assertEqual(self.read("k", IfMatch=f'"a", {etag}', IfUnmodifiedSince=earlier), b"x")
        self.assertEqual(self.read("k", IfNoneMatch='"other"', IfModifiedSince=modified), b"x")

    def test_conditional_changes(self):
        put, delete = self.b.put_object, self.b.delete_object
        self.refused(404, "NoSuchKey", put, Key="k", IfMatch="*")
        etag = put(Key="k", Body=b"1", IfNoneMatch="*")["ETag"]
        self.refused(412, "PreconditionFailed", put, Key="k", IfNoneMatch="*")
        newer = put(Key="k", Body=b"22", IfMatch=etag)["ETag"]
        self.refused(412, "PreconditionFailed", put, Key="k", IfMatch=etag)
        self.refused(412, "PreconditionFailed", delete, Key="k", IfMatch=etag)
        self.refused(412, "PreconditionFailed", delete, Key="k", IfMatchSize=1)
        errors = self.b.delete_objects(Delete={"Objects": [{"Key": "k", "ETag": etag}]})["Errors"]
        self.assertEqual(errors[0]["Code"], "PreconditionFailed")
        delete(Key="k", IfMatch=newer, IfMatchSize=2)
        self.refused(404, "NoSuchKey", self.b.get_object, Key="k")

    def test_checksums(self):
        body = b"123456789"
        digests = {
            "CRC32": zlib.crc32(body).to_bytes(4),
            "CRC32C": bytes.fromhex("e3069283"),
            "CRC64NVME": bytes.fromhex("ae8b14860a799888"),
            "SHA1": hashlib.sha1(body).digest(),
            "SHA256": hashlib.sha256(body).digest(),
        }
        for name, digest in digests.items():
            field = {f"Checksum{name}": encoded(digest)}
            self.b.put_object(Key="k", Body=body, **field)
            self.assertLessEqual(
                field.items(), self.b.head_object(Key="k", ChecksumMode="ENABLED").items()
            )
            self.refused(400, "BadDigest", self.b.put_object, Key="k", Body=b"other", **field)
        self.refused(400, "BadDigest", self.b.put_object, Key="k", ContentMD5=encoded(bytes(16)))
        self.refused(400, "InvalidDigest", self.b.put_object, Key="k", ContentMD5="abc")
        self.answered(
            400, "XAmzContentSHA256Mismatch", signed("PUT", f"/{self.name}/k", b"x", None, "0" * 64)
        )
        removal = b"<Delete><Object><Key>k</Key></Object></Delete>"
        wrong = {"Content-MD5": encoded(bytes(16))}
        self.answered(400, "BadDigest", signed("POST", f"/{self.name}?delete", removal, wrong))
        self.assertEqual(self.read("k"), body)

    def test_copies(self):
        body, other = os.urandom(2 * MIB + 5), self.new_bucket()
        etag = self.b.put_object(Key="a b+", Body=body, Metadata={"m": "1"}, Tagging="t=1")["ETag"]
        source = {"CopySource": {"Bucket": self.name, "Key": "a b+"}}
        for bucket in (self.b, other):
            self.assertEqual(
                bucket.copy_object(Key="c", **source)["CopyObjectResult"]["ETag"], etag
            )
            got = bucket.get_object(Key="c")
            self.assertTrue(
                (got["Body"].read(), got["Metadata"], got["TagCount"]) == (body, {"m": "1"}, 1)
            )
        copy = self.b.copy_object
        self.refused(400, "InvalidRequest", copy, Key="a b+", **source)
        self.refused(412, "PreconditionFailed", copy, Key="d", CopySourceIfNoneMatch=etag, **source)
        self.refused(412, "PreconditionFailed", copy, Key="c", IfNoneMatch="*", **source)
        self.refused(404, "NoSuchKey", copy, Key="d", CopySource=f"{self.name}/absent")
        copy(Key="a b+", MetadataDirective="REPLACE", Metadata={"n": "2"}, **source)
        self.assertEqual(self.b.head_object(Key="a b+")["Metadata"], {"n": "2"})

    def test_tags(self):
        etag, tags = self.b.put_object(Key="k")["ETag"], [{"Key": "a", "Value": "<&>"}]
        self.b.put_object_tagging(Key="k", Tagging={"TagSet": tags})
        self.assertEqual(self.b.get_object_tagging(Key="k")["TagSet"], tags)
        self.refused(
            400, "InvalidTag", self.b.put_object_tagging, Key="k", Tagging={"TagSet": tags * 2}
        )
        self.b.delete_object_tagging(Key="k")
        self.assertEqual(self.b.get_object_tagging(Key="k")["TagSet"], [])
        self.assertEqual(self.b.head_object(Key="k")["ETag"], etag)

    def test_keys_that_cannot_be_paths(self):
        self.b.put_object(Key="a/b", Body=b"x")
        for key in ("a//b", "a/./b", "a/../a/b", "/a/b", "a/b\0"):
            self.refused(400, "InvalidArgument", self.b.put_object, Key=key)
            self.refused(404, "NoSuchKey", self.b.get_object, Key=key)
        for key in ("a", "a/b/", "a/b/c"):
            self.refused(409, "KeyConflict", self.b.put_object, Key=key)
            self.b.delete_object(Key=key)
        for key in ("x" * 256, "x/" * 513):
            self.refused(400, "KeyTooLongError", self.b.put_object, Key=key)
        self.assertEqual((self.keys(), self.read("a/b")), (["a/b"], b"x"))

    def test_directories(self):
        for key in ("explicit/", "explicit/f", "implicit/deep/f"):
            self.b.put_object(Key=key, Body=key.encode())
        self.refused(404, "NoSuchKey", self.b.get_object, Key="implicit/")
        self.b.delete_objects(
            Delete={"Objects": [{"Key": "explicit/f"}, {"Key": "implicit/deep/f"}]}
        )
        self.assertEqual((self.keys(), self.read("explicit/")), (["explicit/"], b"explicit/"))

    def test_listings(self):
        keys = sorted(["a-b", "a/b", "a/c/d", "a0", "b &<c>+%", "line\r\n", "é"], key=str.encode)
        for key in keys:
            self.b.put_object(Key=key)
        for name in ("list_objects", "list_objects_v2", "list_object_versions"):
            paginator = self.s3.get_paginator(name)
            for delimiter, expected in (("", keys), ("/", [keys[0], "a/", *keys[3:]])):
                pages = paginator.paginate(Bucket=self.name, Delimiter=delimiter, MaxKeys=1)
                found = pages.search("[Contents[].Key, Versions[].Key, CommonPrefixes[].Prefix][]")
                self.assertEqual([key for key in found if key], expected)
        self.assertEqual(self.keys(Prefix="a/", StartAfter="a/b"), ["a/c/d"])
        self.assertFalse(self.b.list_objects_v2(MaxKeys=0)["IsTruncated"])
        self.assertIn(b"<Key>b &#38;&#60;c&#62;+%</Key>", signed("GET", f"/{self.name}")[2])
