"""Unusual spellings, and requests that must not pass for something else."""

from harness import Case, signed


class Requests(Case):
    def test_cdata_is_text(self):
        for key in ("d/", "d/a&<b>"):
            self.b.put_object(Key=key)
        key = "d/<!-- <![CDATA[ --><![CDATA[a&<b>]]>"
        path = f"/{self.name}?delete"
        signed("POST", path, f"<Delete><Object><Key>{key}</Key></Object></Delete>".encode())
        self.assertEqual(self.keys(), ["d/"])
        unended = b"<Delete><Object><Key>d/<![CDATA[</Key></Object></Delete>"
        self.answered(400, "MalformedXML", signed("POST", path, unended))

        rule = "<Filter><Prefix><![CDATA[logs/]]></Prefix></Filter><Status>Enabled</Status>"
        rule = f"<Rule>{rule}<Expiration><Days>1</Days></Expiration></Rule>"
        body = f"<LifecycleConfiguration>{rule}</LifecycleConfiguration>".encode()
        signed("PUT", f"/{self.name}?lifecycle", body)
        rules = self.b.get_bucket_lifecycle_configuration()["Rules"]
        self.assertEqual(rules[0]["Filter"], {"Prefix": "logs/"})

    def test_a_refusal_says_when_it_ends_the_connection(self):
        part = {"Key": "k", "UploadId": "none", "PartNumber": 1, "Body": bytes(1 << 20)}
        unread = self.refused(404, "NoSuchUpload", self.b.upload_part, **part)
        self.assertEqual(unread.get("connection"), "close")
        wrong = {"Key": "k", "Body": b"x", "ChecksumCRC32": "AAAAAA=="}
        self.assertNotIn("connection", self.refused(400, "BadDigest", self.b.put_object, **wrong))

    def test_every_form_of_a_date_is_a_condition(self):
        self.b.put_object(Key="k")
        for date in (
            "Tue, 03 Mar 1998 10:00:00 GMT",
            "Tuesday, 03-Mar-98 10:00:00 GMT",
            "Tue Mar  3 10:00:00 1998",
            "Tue, 3 Mar 1998 11:00:00 +0100",
        ):
            reply = signed("GET", f"/{self.name}/k", None, {"If-Unmodified-Since": date})
            self.answered(412, "PreconditionFailed", reply)

    def test_two_kinds_of_encryption(self):
        for options in (
            {"ServerSideEncryption": "AES256", "SSEKMSKeyId": "key"},
            {"ServerSideEncryption": "AES256", "SSECustomerAlgorithm": "AES256"},
            {"SSEKMSKeyId": "key"},
        ):
            self.refused(400, "InvalidArgument", self.b.put_object, Key="k", **options)

    def test_another_owner(self):
        self.b.put_object(Key="k")
        copy = {"Key": "copy", "CopySource": f"{self.name}/k"}
        denied = (403, "AccessDenied")
        self.refused(*denied, self.b.copy_object, ExpectedSourceBucketOwner="other", **copy)
        self.b.copy_object(ExpectedSourceBucketOwner="coppice", **copy)
        policy = {"Owner": {"ID": "other"}, "Grants": self.b.get_bucket_acl()["Grants"]}
        self.refused(*denied, self.b.put_bucket_acl, AccessControlPolicy=policy)

    def test_a_redirect_is_set_but_not_copied(self):
        self.b.put_object(Key="k", Metadata={"a": "b"})
        source = f"{self.name}/k"
        self.b.copy_object(Key="k", CopySource=source, WebsiteRedirectLocation="/there")
        self.b.copy_object(Key="copy", CopySource=source)
        for key, redirect in (("k", "/there"), ("copy", None)):
            head = self.b.head_object(Key=key)
            self.assertEqual(head.get("WebsiteRedirectLocation"), redirect)
            self.assertEqual(head["Metadata"], {"a": "b"})

    def test_a_completion_is_repeated_only_with_the_same_parts(self):
        upload = {"Key": "k", "UploadId": self.b.create_multipart_upload(Key="k")["UploadId"]}
        etag = self.b.upload_part(PartNumber=1, Body=b"x", **upload)["ETag"]

        def complete(etag):
            parts = {"Parts": [{"PartNumber": 1, "ETag": etag}]}
            return self.b.complete_multipart_upload(MultipartUpload=parts, **upload)["ETag"]

        self.assertEqual(complete(etag), complete(etag))
        self.refused(404, "NoSuchUpload", complete, etag="0" * 32)

    def test_versions_of_a_delete_and_of_an_acl(self):
        self.b.put_bucket_versioning(VersioningConfiguration={"Status": "Enabled"})
        self.b.delete_object(Key="absent", IfMatch="*")
        self.assertNotIn("DeleteMarkers", self.b.list_object_versions())
        version = self.b.put_object(Key="k")["VersionId"]
        headers = self.b.get_object_acl(Key="k")["ResponseMetadata"]["HTTPHeaders"]
        self.assertEqual(headers["x-amz-version-id"], version)

    def test_configurations_that_would_do_nothing(self):
        illegal = "IllegalVersioningConfigurationException"
        self.refused(400, illegal, self.b.put_bucket_versioning, VersioningConfiguration={})
        put = self.b.put_bucket_lifecycle_configuration
        rule = {"Status": "Enabled", "Expiration": {"ExpiredObjectDeleteMarker": True}}
        tagged = {**rule, "Filter": {"Tag": {"Key": "a", "Value": "b"}}}
        self.refused(400, "InvalidRequest", put, LifecycleConfiguration={"Rules": [tagged]})
        put(LifecycleConfiguration={"Rules": [{**rule, "Filter": {}, "ID": "é" * 255}]})
