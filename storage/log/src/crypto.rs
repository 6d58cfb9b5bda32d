use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};

use crate::extent::{SEALED_CHUNK_BYTES, TAG_BYTES};
use crate::{CHUNK_BYTES, LogError, SegmentId};

/// Names a master key without revealing it.
pub type KeyId = [u8; 16];
pub type Salt = [u8; 16];

#[derive(Clone)]
pub struct MasterKey([u8; 32]);

impl MasterKey {
    pub fn new(bytes: [u8; 32]) -> Self {
        Self(bytes)
    }

    pub fn bytes(&self) -> [u8; 32] {
        self.0
    }

    /// A key for another use, which `purpose` names once and for all.
    pub fn derive(&self, purpose: &'static str) -> [u8; 32] {
        blake3::derive_key(purpose, &self.0)
    }

    pub fn id(&self) -> KeyId {
        let digest = self.derive("coppice 2027 master key id");
        std::array::from_fn(|index| digest[index])
    }

    #[expect(clippy::expect_used, reason = "blake3 gives the 32 bytes that AES-256 takes")]
    pub(crate) fn segment_key(&self, segment: SegmentId, salt: Salt) -> SegmentKey {
        let material = [&self.0[..], &salt, &segment.0.to_le_bytes()].concat();
        let derived = blake3::derive_key("coppice 2027 segment key", &material);
        let key = UnboundKey::new(&AES_256_GCM, &derived).expect("the key has the right length");
        SegmentKey { cipher: LessSafeKey::new(key), segment, salt }
    }

    /// Encrypts what lies in no segment. `context` is needed to open it, and `salt` must be random.
    pub fn seal(&self, context: &[u8], salt: Salt, plain: &[u8]) -> Vec<u8> {
        let tag_bytes = plain.len().div_ceil(CHUNK_BYTES) * TAG_BYTES;
        let mut sealed = vec![0; salt.len() + plain.len() + tag_bytes];
        sealed[..salt.len()].copy_from_slice(&salt);
        self.context_key(context, salt).seal(0, &[plain], &mut sealed[salt.len()..]);
        sealed
    }

    pub fn open(&self, context: &[u8], sealed: &[u8]) -> Option<Vec<u8>> {
        let (salt, sealed) = sealed.split_first_chunk()?;
        let tag_bytes = sealed.len().div_ceil(SEALED_CHUNK_BYTES) * TAG_BYTES;
        let mut plain = vec![0; sealed.len().checked_sub(tag_bytes)?];
        self.context_key(context, *salt).open(0, sealed, &mut plain).ok().map(|()| plain)
    }

    fn context_key(&self, context: &[u8], salt: Salt) -> SegmentKey {
        let key = blake3::keyed_hash(&self.derive("coppice 2027 sealed apart"), context);
        Self(key.into()).segment_key(SegmentId(0), salt)
    }
}

/// Seals and opens the chunks of one segment.
pub(crate) struct SegmentKey {
    cipher: LessSafeKey,
    pub segment: SegmentId,
    pub salt: Salt,
}

impl SegmentKey {
    /// Encrypts `pieces` into `sealed`, which will be stored at `offset`.
    #[expect(clippy::expect_used, reason = "sealing fails only if the lengths differ")]
    pub fn seal(&self, offset: u32, pieces: &[&[u8]], sealed: &mut [u8]) {
        let chunks = pieces.iter().flat_map(|piece| piece.chunks(CHUNK_BYTES));
        for (index, (chunk, out)) in chunks.zip(sealed.chunks_mut(SEALED_CHUNK_BYTES)).enumerate() {
            let (ciphertext, tag) = out.split_at_mut(out.len() - TAG_BYTES);
            let nonce = nonce(chunk_offset(offset, index));
            self.cipher
                .seal_out_of_place_scatter(nonce, Aad::empty(), chunk, ciphertext, &[], tag)
                .expect("only the last piece ends inside a chunk");
        }
    }

    /// Decrypts `sealed`, read from `offset`, into all of `plain`. On failure `plain` is zeroed.
    pub fn open(&self, offset: u32, sealed: &[u8], plain: &mut [u8]) -> Result<(), LogError> {
        let mut chunks = sealed.chunks(SEALED_CHUNK_BYTES);
        let failed = plain.chunks_mut(CHUNK_BYTES).enumerate().position(|(index, out)| {
            let chunk = chunks.next().and_then(<[u8]>::split_last_chunk::<TAG_BYTES>);
            let nonce = nonce(chunk_offset(offset, index));
            chunk.is_none_or(|(text, tag)| {
                self.cipher.open_separate_gather(nonce, Aad::empty(), text, tag, out).is_err()
            })
        });
        let Some(index) = failed else { return Ok(()) };
        plain.fill(0);
        Err(LogError::Damaged { segment: self.segment, offset: chunk_offset(offset, index) })
    }
}

fn chunk_offset(offset: u32, index: usize) -> u32 {
    offset + (index * SEALED_CHUNK_BYTES) as u32
}

fn nonce(offset: u32) -> Nonce {
    let mut bytes = [0; 12];
    bytes[..4].copy_from_slice(&offset.to_le_bytes());
    Nonce::assume_unique_for_key(bytes)
}
