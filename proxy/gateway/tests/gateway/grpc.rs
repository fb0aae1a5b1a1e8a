use brim_backend::ErrorKind;
use brim_grpc::GenerateRequest;
use brim_grpc::inference_client::InferenceClient;
use futures::TryStreamExt;

use crate::rig::*;
use crate::scripted::Ending;

#[tokio::test]
async fn grpc_gives_the_same_events_and_errors_as_http() {
    let server = start().await;
    let mut client = InferenceClient::connect(server.grpc.clone()).await.unwrap();
    let request = GenerateRequest {
        prompt: "Hi".into(),
        ..Default::default()
    };
    let whole = client.generate(request.clone()).await.unwrap().into_inner();
    assert_eq!(
        (&*whole.text, &*whole.finish_reason),
        ("Hello world", "stop")
    );
    assert_eq!(
        whole.usage.unwrap().receipt.unwrap().price_source,
        "example"
    );

    let stream = client.generate_stream(request.clone()).await.unwrap();
    let messages: Vec<_> = stream.into_inner().try_collect().await.unwrap();
    let parts = messages
        .iter()
        .map(|part| (&*part.text, part.usage.is_some()));
    assert_eq!(
        parts.collect::<Vec<_>>(),
        [("Hello", false), (" world", false), ("", true)]
    );

    server.first.end_with(Ending::Fail(ErrorKind::QueueFull));
    let status = client.generate(request).await.unwrap_err();
    assert_eq!(status.code(), tonic::Code::ResourceExhausted);
}
