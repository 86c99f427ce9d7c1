import { RustWallet } from "./rust-wallet.mjs";
import { serve } from "./serve.mjs";

await serve(RustWallet);
