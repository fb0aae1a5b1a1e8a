//! brim's streamed gRPC call.

use anyhow::Result;
use brim_grpc::GenerateRequest;
use brim_grpc::inference_client::InferenceClient;
use tokio::time::timeout;
use tonic::transport::Channel;
use tonic::{Code, Request, Status};

use super::{Ask, Connection, ErrorKind, Failure, PromptDetails, Receipt, Usage, grpc_chat};
use crate::prompt::Content;

pub struct GrpcClient {
    client: InferenceClient<Channel>,
    connection: Connection,
}

impl GrpcClient {
    pub async fn connect(address: &str, connection: &Connection) -> Result<Self> {
        Ok(Self {
            client: InferenceClient::connect(format!("http://{address}")).await?,
            connection: connection.clone(),
        })
    }

    fn request(&self, ask: Ask) -> Result<Request<GenerateRequest>, Failure> {
        let mut request = Request::new(GenerateRequest {
            model: ask.model.into(),
            max_tokens: ask.output_tokens.try_into().ok(),
            temperature: Some(0.0),
            ignore_eos: ask.ignore_end,
            service_tier: ask.group.service_tier.clone().unwrap_or_default(),
            ..Default::default()
        });
        for (name, value) in ask.headers(self.connection.api_key.as_deref()) {
            let value = value
                .parse()
                .map_err(|_| ErrorKind::Rejected.because(format!("{name} is not plain text")))?;
            request.metadata_mut().insert(name, value);
        }
        let message = request.get_mut();
        match ask.content {
            Content::Tokens(tokens) => message.prompt_token_ids = tokens,
            Content::Text(text) => message.prompt = text,
            Content::Chat(chat) => grpc_chat::fill(message, &chat).map_err(|problem| {
                ErrorKind::Rejected.because(format!("{problem}; give the server's http:// URL"))
            })?,
        }
        Ok(request)
    }

    pub(super) async fn send(
        &self,
        ask: Ask<'_>,
        mut on_token: impl FnMut(),
    ) -> Result<Option<Usage>, Failure> {
        let (mut client, silence) = (self.client.clone(), self.connection.silence);
        let silent = |_| ErrorKind::Timeout.because(format!("nothing came for {silence:?}"));
        let response = timeout(silence, client.generate_stream(self.request(ask)?))
            .await
            .map_err(silent)?;
        let (mut stream, mut usage) = (response.map_err(failure)?.into_inner(), None);
        while let Some(message) = timeout(silence, stream.message())
            .await
            .map_err(silent)?
            .map_err(failure)?
        {
            if !message.token_ids.is_empty() {
                on_token();
            }
            usage = message.usage.or(usage);
        }
        Ok(usage.map(|usage| Usage {
            prompt_tokens: usage.prompt_tokens as usize,
            completion_tokens: usage.completion_tokens as usize,
            prompt_tokens_details: (usage.prompt_tokens_details).map(|details| PromptDetails {
                cached_tokens: Some(details.cached_tokens as usize),
            }),
            cost: Some(usage.cost),
            receipt: usage.receipt.map(|receipt| Receipt {
                useful_flops: Some(receipt.useful_flops).filter(|&flops| flops > 0),
                device_seconds: receipt.device_seconds,
                joules: receipt.joules,
                energy_source: receipt.energy_source,
                serial_cost: receipt.serial_cost,
                full_batch_cost: receipt.full_batch_cost,
                price_source: receipt.price_source,
            }),
        }))
    }
}

fn failure(status: Status) -> Failure {
    let kind = match status.code() {
        Code::ResourceExhausted => ErrorKind::Refused,
        Code::Unavailable => ErrorKind::Connection,
        Code::DeadlineExceeded => ErrorKind::Timeout,
        Code::Internal | Code::Unknown | Code::DataLoss => ErrorKind::ServerError,
        _ => ErrorKind::Rejected,
    };
    kind.because(format!("gRPC {:?}: {}", status.code(), status.message()))
}
