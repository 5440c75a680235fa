// Calls a gateway with OpenAI's and Vercel's JavaScript clients, and prints what each call gave.
// usage: node node.mjs GATEWAY_URL SCENARIO, from a folder that has those packages
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, streamText } from "ai";
import OpenAI from "openai";

const [url, scenario] = process.argv.slice(2);
const options = { baseURL: `${url}/v1`, apiKey: "app" };
const [openai, vercel] = [new OpenAI(options), createOpenAI(options)];
const prompt = "What is the capital of France?";

async function vercelStream(model) {
  const result = { text: "", errors: [] };
  for await (const part of streamText({ model, prompt, maxOutputTokens: 16, temperature: 0, onError() {} })
    .fullStream) {
    if (part.type === "text-delta") result.text += part.text;
    if (part.type === "error") result.errors.push(`${part.error.name}: ${JSON.stringify(part.error)}`);
  }
  return result;
}

const scenarios = {
  async answers() {
    const ask = { model: "public", messages: [{ role: "user", content: prompt }], max_tokens: 16, temperature: 0 };
    const whole = await openai.chat.completions.create(ask);
    const streamed = await openai.chat.completions.stream(ask).finalChatCompletion();
    const generated = await generateText({ model: vercel.chat("public"), prompt, maxOutputTokens: 16, temperature: 0 });
    return {
      models: [whole.model, streamed.model, generated.response.modelId],
      texts: [whole.choices[0].message.content, streamed.choices[0].message.content, generated.text],
      vercel: await vercelStream(vercel.chat("public")),
    };
  },
  async failure() {
    const raised = await openai.responses
      .stream({ model: "m", input: prompt })
      .finalResponse()
      .catch((error) => error.code);
    return { raised, vercel: await vercelStream(vercel.responses("m")) };
  },
};
console.log(JSON.stringify(await scenarios[scenario]()));
