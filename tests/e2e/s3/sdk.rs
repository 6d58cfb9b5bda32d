use aws_sdk_s3::config::{BehaviorVersion, Credentials, Region};
use aws_sdk_s3::primitives::ByteStream;
use aws_sdk_s3::types::{ChecksumAlgorithm, ChecksumMode, CompletedMultipartUpload, CompletedPart};

use crate::support::{Host, MIB, S3_ARGUMENT, noise};

#[tokio::test]
async fn aws_sdk_s3() {
    let host = Host::start_with(&[S3_ARGUMENT]);
    let (access, bytes) = (host.s3(), noise(1, 5 * MIB as usize));
    let config = aws_sdk_s3::Config::builder()
        .behavior_version(BehaviorVersion::latest())
        .region(Region::new("us-east-1"))
        .endpoint_url(format!("http://{}", access.address))
        .credentials_provider(Credentials::new(access.key_id, access.secret, None, None, "token"));
    let s3 = aws_sdk_s3::Client::from_conf(config.build());
    s3.create_bucket().bucket("work").send().await.unwrap();
    std::fs::write(host.path("file"), &bytes).unwrap();
    // A file is sent in chunks, with its checksum in a trailer.
    let file = async || ByteStream::from_path(host.path("file")).await.unwrap();
    s3.put_object().bucket("work").key("whole").body(file().await).send().await.unwrap();

    let upload = s3
        .create_multipart_upload()
        .bucket("work")
        .key("parts")
        .checksum_algorithm(ChecksumAlgorithm::Crc64Nvme);
    let (id, mut parts) =
        (upload.send().await.unwrap().upload_id.unwrap(), CompletedMultipartUpload::builder());
    for number in [1, 2] {
        let part = s3.upload_part().bucket("work").key("parts").upload_id(&id).part_number(number);
        let part = part
            .checksum_algorithm(ChecksumAlgorithm::Crc64Nvme)
            .body(file().await)
            .send()
            .await
            .unwrap();
        parts =
            parts.parts(CompletedPart::builder().part_number(number).set_e_tag(part.e_tag).build());
    }
    let completion = s3.complete_multipart_upload().bucket("work").key("parts").upload_id(id);
    completion.multipart_upload(parts.build()).send().await.unwrap();

    let listing = s3.list_objects_v2().bucket("work").send().await.unwrap();
    assert_eq!(
        Vec::from_iter(listing.contents().iter().flat_map(|it| it.key())),
        ["parts", "whole"]
    );
    for (key, copies) in [("whole", 1), ("parts", 2)] {
        let got = s3
            .get_object()
            .bucket("work")
            .key(key)
            .checksum_mode(ChecksumMode::Enabled)
            .send()
            .await
            .unwrap();
        assert!(got.checksum_crc32.is_some() || got.checksum_crc64_nvme.is_some());
        assert!(got.body.collect().await.unwrap().to_vec() == bytes.repeat(copies));
    }
}
