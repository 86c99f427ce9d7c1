// Runs wallets for the tests: one JSON call a line on stdin, one answer a line on stdout.
import { createInterface } from "node:readline";

export const BASIC_MESSAGE = "https://didcomm.org/basicmessage/2.0/message";

const describe = (error) => [error, ...(error.cause?.errors ?? []).map(describe)].join("; ");

export async function serve(Wallet) {
  console.log = console.info = console.error; // The libraries log, and stdout carries the answers.
  const wallets = {};
  for await (const line of createInterface({ input: process.stdin })) {
    const { wallet, call, args } = JSON.parse(line);
    let answer;
    try {
      wallets[wallet] ??= new Wallet();
      answer = { result: (await wallets[wallet][call](args)) ?? null };
    } catch (error) {
      console.error(error);
      answer = { error: describe(error) };
    }
    process.stdout.write(JSON.stringify(answer) + "\n");
  }
  process.exit();
}
