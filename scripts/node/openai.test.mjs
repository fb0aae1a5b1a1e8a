// node openai.test.mjs URL EXPECTED_ANSWER
import assert from "node:assert/strict";
import { argv, stdout } from "node:process";
import OpenAI from "openai";

const [baseURL, text] = argv.slice(2);
const client = new OpenAI({ baseURL, apiKey: "unused" });
const chat = client.chat.completions;
const asked = {
  model: (await client.models.list()).data[0].id,
  messages: [{ role: "user", content: "What is the capital of France?" }],
  temperature: 0,
  max_tokens: 100,
};

const whole = await chat.create(asked);
const streamed = await chat.stream({ ...asked, stream_options: { include_usage: true } }).finalChatCompletion();
for (const answer of [whole, streamed]) {
  assert.equal(answer.choices[0].message.content, text);
  assert.ok(answer.usage.cost > 0);
}

const cities = ["Paris", "Oslo"];
const schema = { type: "object", properties: { city: { enum: cities } }, required: ["city"], additionalProperties: false };
const formed = await chat.parse({
  ...asked,
  response_format: { type: "json_schema", json_schema: { name: "place", strict: true, schema } },
});
assert.ok(cities.includes(formed.choices[0].message.parsed.city));

const calling = {
  ...asked,
  tools: [{ type: "function", function: { name: "weather", strict: true, parameters: schema } }],
  tool_choice: { type: "function", function: { name: "weather" } },
};
for (const answer of [await chat.parse(calling), await chat.stream(calling).finalChatCompletion()]) {
  const [call, ...others] = answer.choices[0].message.tool_calls;
  assert.deepEqual([call.function.name, others], ["weather", []]);
  assert.ok(cities.includes(call.function.parsed_arguments.city));
}
stdout.write(`${JSON.stringify({ step: "node", cost: whole.usage.cost })}\n`);
