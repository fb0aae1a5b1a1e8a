//! Builds the tokenizer that a GGUF file describes, from the parts that a `tokenizer.json` would have.

use brim_gguf::tokenizer::{Model, SPACE_MARK, SpacePrefix, TokenKind, TokenizerInfo};
use tokenizers::decoders::{self, byte_fallback::ByteFallback, fuse::Fuse, strip::Strip};
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::normalizers::{self, NFC, Prepend, Replace};
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::pre_tokenizers::{self, byte_level::ByteLevel};
use tokenizers::processors::template::TemplateProcessing;
use tokenizers::{AddedToken, Result, SplitDelimiterBehavior, Tokenizer};

pub fn tokenizer(info: &TokenizerInfo) -> Result<Tokenizer> {
    let mut tokenizer = Tokenizer::new(bpe(info)?);
    let mut normalizer = Vec::new();
    if info.nfc {
        normalizer.push(NFC.into());
    }
    match info.model {
        Model::ByteLevel(pre_tokenizer) => {
            let mut steps = Vec::new();
            for &pattern in pre_tokenizer.patterns {
                let pattern = SplitPattern::Regex(pattern.into());
                steps.push(Split::new(pattern, SplitDelimiterBehavior::Isolated, false)?.into());
            }
            // It only spells bytes: it adds no space, and has no pattern of its own.
            let bytes = ByteLevel::new(false, false, false);
            steps.push(bytes.into());
            tokenizer
                .with_pre_tokenizer(Some(pre_tokenizers::sequence::Sequence::new(steps)))
                .with_decoder(Some(bytes));
        }
        Model::SentencePiece(prefix) => {
            let mut decoder = vec![
                Replace::new(SPACE_MARK.to_string(), " ")?.into(),
                ByteFallback::new().into(),
                Fuse::new().into(),
            ];
            if prefix != SpacePrefix::Never {
                decoder.push(Strip::new(' ', 1, 0).into());
            }
            if prefix == SpacePrefix::Always {
                normalizer.push(Prepend::new(SPACE_MARK.into()).into());
            } else if prefix == SpacePrefix::First {
                let first = Metaspace::new(SPACE_MARK, PrependScheme::First, false);
                tokenizer.with_pre_tokenizer(Some(first));
            }
            normalizer.push(Replace::new(" ", SPACE_MARK)?.into());
            tokenizer.with_decoder(Some(decoders::sequence::Sequence::new(decoder)));
        }
    }
    tokenizer
        .with_normalizer(Some(normalizers::Sequence::new(normalizer)))?
        .with_post_processor(Some(bos_and_eos(info)?));
    tokenizer.add_tokens(info.tokens.iter().filter_map(|token| {
        let special = token.kind == TokenKind::Special;
        (special || token.kind == TokenKind::UserDefined).then(|| {
            let added = AddedToken::from(token.text, special).normalized(false);
            added.rstrip(info.takes_space(token))
        })
    }))?;
    Ok(tokenizer)
}

/// Added tokens are in its vocabulary too, so that they keep their ids.
fn bpe(info: &TokenizerInfo) -> Result<BPE> {
    let mut vocabulary = Vocab::with_capacity(info.tokens.len());
    vocabulary.extend(
        info.tokens
            .iter()
            .map(|token| (token.text.to_owned(), token.id)),
    );
    let merges = (info.merges.iter()).map(|&(left, right)| (left.into(), right.into()));
    let builder = BPE::builder().vocab_and_merges(vocabulary, merges.collect());
    match (info.model, info.roles.get("unk_token")) {
        (Model::ByteLevel(pre_tokenizer), _) => builder.ignore_merges(pre_tokenizer.ignore_merges),
        (_, Some(unknown)) => builder.byte_fallback(true).unk_token(unknown.text.into()),
        (_, None) => builder.byte_fallback(true),
    }
    .build()
}

fn bos_and_eos(info: &TokenizerInfo) -> Result<TemplateProcessing> {
    let bos = info.add_bos.map(|id| ("bos", id));
    let eos = info.add_eos.map(|id| ("eos", id));
    let order = [bos.map(|_| "bos"), Some("$A"), eos.map(|_| "eos")];
    Ok(TemplateProcessing::builder()
        .try_single(order.into_iter().flatten().collect::<Vec<_>>())?
        .special_tokens(bos.into_iter().chain(eos).collect::<Vec<_>>())
        .build()?)
}
