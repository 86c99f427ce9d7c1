// Unmodified Credo wallets. The argument names the version: 0.5 or 0.6.
import { setTimeout } from "node:timers/promises";
import { serve } from "../drivers/serve.mjs";
import { credo, loggerOf } from "./credo-versions.mjs";

class Wallet {
  #agent;
  #api;
  #texts = [];
  #errors = [];

  /** Opens the store at `path`, or makes it. `alsoLive` turns live mode on beside `strategy`, as BC Wallet does. */
  async start({ path, invitation, strategy, alsoLive, legacyPrefix = false, peerMethod }) {
    const error = (text, details) => this.#errors.push(`${text} ${details?.error?.message ?? ""}`);
    this.#agent = credo.agent({
      storage: { type: "sqlite", config: { path } },
      logger: loggerOf(error),
      recipient: { mediatorInvitationUrl: invitation, mediatorPickupStrategy: strategy ?? undefined, mediatorPollingInterval: 500 },
      connections: { autoAcceptConnections: true, peerNumAlgoForDidExchangeRequests: peerMethod },
      legacyPrefix,
    });
    this.#api = this.#agent.didcomm ?? this.#agent;
    for (const Transport of credo.transports) this.#api.registerOutboundTransport(new Transport());
    this.#agent.events.on(credo.processedEvent, ({ payload: { message } }) => {
      if (message.type.endsWith("/basicmessage/1.0/message")) this.#texts.push(message.content);
    });
    await this.#agent.initialize();
    if (alsoLive) await this.#api.mediationRecipient.initiateMessagePickup(undefined, "PickUpV2LiveMode");
  }

  /** As BC Wallet has done. On a slow link, each call opens a socket of its own. */
  async startPickupOften({ times }) {
    const started = [];
    for (let call = 0; call < times; call++) {
      started.push(this.#api.mediationRecipient.initiateMessagePickup(undefined, "Implicit"));
      await setTimeout(50);
    }
    await Promise.all(started);
  }

  async close() {
    if (this.#agent?.isInitialized) await this.#agent.shutdown();
  }

  received() {
    return this.#texts;
  }

  errors() {
    return this.#errors;
  }

  async grants() {
    return (await this.#api.mediationRecipient.getMediators()).filter((record) => record.isReady).length;
  }

  /** Takes a further mediator as its default. Unless `direct`, it connects through the present one, as Bifold does. */
  async changeMediator({ invitation, direct }) {
    const recipient = this.#api.mediationRecipient;
    const routing = await recipient.getRouting({ useDefaultMediator: !direct });
    const connection = await this.#api.connections.getById(await this.accept({ invitation, routing }));
    const grant = await recipient.requestAndAwaitGrant(connection, 40_000);
    await recipient.setDefaultMediator(grant);
    await recipient.initiateMessagePickup(grant);
  }

  /** What Bifold reads to tell a mediator's invitation from a contact's. */
  async goalCode({ invitation }) {
    return (await this.#api.oob.parseInvitation(invitation)).goalCode;
  }

  async strategy() {
    return (await this.#api.mediationRecipient.findDefaultMediator()).pickupStrategy;
  }

  /** With `endpoint`, contacts write to another address of the mediator than the one in the grant. */
  async invite({ endpoint }) {
    const routing = await this.#api.mediationRecipient.getRouting();
    if (endpoint) routing.endpoints = [endpoint];
    const { outOfBandInvitation } = await this.#api.oob.createInvitation({ routing });
    return outOfBandInvitation.toUrl({ domain: "https://wallet.example" });
  }

  async accept({ invitation, routing }) {
    const options = { label: "wallet", routing };
    const { connectionRecord } = await this.#api.oob.receiveInvitationFromUrl(invitation, options);
    return (await this.#api.connections.returnWhenIsConnected(connectionRecord.id, { timeoutMs: 40_000 })).id;
  }

  async contacts() {
    const connections = await this.#api.connections.getAll();
    return connections.filter(({ state, role }) => role === "responder" && state === "completed").map(({ id }) => id);
  }

  async send({ connection, texts }) {
    for (const text of texts) await this.#api.basicMessages.sendMessage(connection, text);
  }

  /** Sends the mediator a message of a protocol that Credo itself lacks, as a wallet's own module would. */
  async tellMediator({ type, fields }) {
    const json = { "@id": crypto.randomUUID(), "@type": type, ...fields };
    const message = credo.core.JsonTransformer.fromJSON(json, credo.Message);
    const connection = await this.#api.mediationRecipient.findDefaultMediatorConnection();
    const outbound = new credo.Outbound(message, { agentContext: this.#agent.context, connection });
    await this.#agent.dependencyManager.resolve(credo.Sender).sendMessage(outbound);
  }
}

await serve(Wallet);
