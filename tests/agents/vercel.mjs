// Usage: node vercel.mjs PROVIDER FUNCTION PROMPT. It prints the model's last text.
import { readFile } from "node:fs/promises";
import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
import * as ai from "ai";
import { z } from "zod";

const [provider, functionName, prompt] = process.argv.slice(2);
const settings = { baseURL: process.env.BASE_URL, apiKey: process.env.API_KEY };
const models = {
  chat: createOpenAI(settings).chat("gpt-5.5"),
  responses: createOpenAI(settings).responses("gpt-5.5"),
  anthropic: createAnthropic(settings)("claude-opus-4-6"),
  compatible: createOpenAICompatible({ name: "gateway", includeUsage: true, ...settings })("served"),
};
const read = ai.tool({
  description: "Reads a file.",
  inputSchema: z.object({ name: z.enum(["north", "south"]) }),
  execute: ({ name }) => readFile(name, "utf8"),
});

const result = await ai[functionName]({
  model: models[provider],
  system: "Be brief.",
  prompt,
  tools: { read },
  stopWhen: ai.stepCountIs(3),
  maxRetries: 0,
  providerOptions: {
    openai: { reasoningEffort: "low" },
    anthropic: { thinking: { type: "adaptive" } },
  },
  onError: ({ error }) => {
    console.error(error);
    process.exitCode = 1;
  },
});
console.log(await result.text);
