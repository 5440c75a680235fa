// Calls the gateway named in the page's query with OpenAI's client, and posts what it saw to the page's server.
import OpenAI from "./node_modules/openai/index.mjs";

const baseURL = `${location.search.slice(1)}/v1`;
const client = new OpenAI({ baseURL, apiKey: "app", dangerouslyAllowBrowser: true, maxRetries: 0 });
const ask = { model: "smol", messages: [{ role: "user", content: "What is the capital of France?" }], max_tokens: 12 };
const seen = {};
try {
  const answer = await client.chat.completions.stream({ ...ask, temperature: 0 }).finalChatCompletion();
  seen.text = answer.choices[0].message.content;
  await client.chat.completions.create(ask);
} catch (error) {
  seen.error = { status: error.status, id: error.requestID, retry: error.headers?.get("retry-after-ms") };
}
await fetch("/seen", { method: "POST", body: JSON.stringify(seen) });
