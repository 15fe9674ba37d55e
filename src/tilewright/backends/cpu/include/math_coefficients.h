// Written by tools/fit_polynomials.py; do not edit. Part of vector_math.h.
// A constant is a sum of pieces, the largest first. A polynomial starts at its lowest power.
#define TW_TABLE static const __attribute__((unused))

TW_TABLE float tw_ln2_table_f32[] = {0x1.62e43p-1f, -0x1.05c61p-29f};
TW_TABLE float tw_log10_2_table_f32[] = {0x1.344136p-2f, -0x1.ec10cp-27f};
TW_TABLE float tw_log2_e_table_f32[] = {0x1.715476p+0f, 0x1.4ae0cp-26f};
TW_TABLE float tw_log10_e_table_f32[] = {0x1.bcb7b2p-2f, -0x1.5b235ep-27f};
TW_TABLE float tw_half_pi_table_f32[] = {0x1.921fb6p+0f, -0x1.777a5cp-25f, -0x1.ee59dap-50f};
TW_TABLE float tw_exp_table_f32[] = {0x1.fffffep-2f, 0x1.5554bp-3f, 0x1.555718p-5f, 0x1.12279ep-7f,
  0x1.6b711ep-10f};
TW_TABLE float tw_log_table_f32[] = {0x1.55557ap-1f, 0x1.995ed6p-2f, 0x1.31e088p-2f};
TW_TABLE float tw_sin_table_f32[] = {-0x1.55553ep-3f, 0x1.110474p-7f, -0x1.98599ap-13f};
TW_TABLE float tw_cos_table_f32[] = {-0x1p-1f, 0x1.555546p-5f, -0x1.6c09aap-10f, 0x1.9931bp-16f};
TW_TABLE float tw_erf_near_table_f32[] = {0x1.06eba8p-3f, -0x1.81274p-2f, 0x1.ce2d52p-4f, -0x1.b7fec4p-6f,
  0x1.542fecp-8f, -0x1.a5197ap-11f, 0x1.4c5cb4p-14f};
TW_TABLE float tw_erf_far_table_f32[] = {-0x1.d97fcp+0f, -0x1.51c996p+1f, -0x1.afb0c8p-1f, -0x1.53118p-5f,
  0x1.3ddc36p-7f, -0x1.b999fep-10f, 0x1.37f6d2p-13f};

TW_TABLE double tw_ln2_table_f64h[] = {0x1.62e42fefa4p-1, -0x1.8432a1b0e2634p-43};
TW_TABLE double tw_log10_2_table_f64h[] = {0x1.34413509f8p-2, -0x1.80433b83b532ap-44};
TW_TABLE double tw_log2_e_table_f64h[] = {0x1.71547652b82fep+0, 0x1.777d0ffda0d24p-56};
TW_TABLE double tw_log10_e_table_f64h[] = {0x1.bcb7b1526e50ep-2, 0x1.95355baaafad3p-57};
TW_TABLE double tw_half_pi_table_f64h[] = {0x1.921fb544p+0, 0x1.0b4611a6p-34, 0x1.3198a2ep-69,
  0x1.b839a252049c1p-104};
TW_TABLE double tw_exp_table_f64h[] = {0x1p-1, 0x1.5555555555559p-3, 0x1.555555555554dp-5,
  0x1.111111110f654p-7, 0x1.6c16c16c1ab0ap-10, 0x1.a01a01b003fe4p-13, 0x1.a01a018e08733p-16,
  0x1.71ddf80de747ap-19, 0x1.27e5134c72c5cp-22, 0x1.af5f2f44a53cfp-26, 0x1.1f1a141703cb9p-29};
TW_TABLE double tw_log_table_f64h[] = {0x1.5555555555592p-1, 0x1.999999997ff1bp-2, 0x1.24924941e176bp-2,
  0x1.c71c5213f2e72p-3, 0x1.74663d0f27b2cp-3, 0x1.39a1e3f596475p-3, 0x1.2f03f89deb87bp-3};
TW_TABLE double tw_sin_table_f64h[] = {-0x1.5555555555549p-3, 0x1.111111110f89ap-7, -0x1.a01a019c1396bp-13,
  0x1.71de35784588ep-19, -0x1.ae5e65fc8a00ap-26, 0x1.5d92c74bb78cfp-33};
TW_TABLE double tw_cos_table_f64h[] = {-0x1p-1, 0x1.555555555554bp-5, -0x1.6c16c16c15042p-10,
  0x1.a01a019c95ec4p-16, -0x1.27e4f7f76a71p-22, 0x1.1ee9e0217d0f6p-29, -0x1.8fa8d760cca3dp-37};
TW_TABLE double tw_erf_near_table_f64h[] = {0x1.06eba8214db68p-3, -0x1.812746b0379b5p-2, 0x1.ce2f21a040bp-4,
  -0x1.b82ce311f6f9ep-6, 0x1.565bccf9068d3p-8, -0x1.c02db03fa215bp-11, 0x1.f9a2bb435cdc1p-14,
  -0x1.f4ca5b2db12c3p-17, 0x1.b98079ed045f2p-20, -0x1.5c0ba2e68ff83p-23, 0x1.d73c9569e5937p-27,
  -0x1.ac17aa3e8ddd5p-31};
TW_TABLE double tw_erf_far_table_f64h[] = {-0x1.d97fbf27aa2a2p+0, -0x1.51c9b0006c16bp+1,
  -0x1.afabc11a34a5fp-1, -0x1.5477f08d09048p-5, 0x1.48c9d164c8ap-7, -0x1.033f25870971dp-9,
  0x1.f1a32c96c2b56p-13, 0x1.ba4935d8a4fdep-16, -0x1.ca6ad01c35c4bp-16, 0x1.4a3316306361ap-17,
  -0x1.348b8e01337b8p-19, 0x1.5cd8d7c1c16bap-22, -0x1.49d92c64d4cabp-28, -0x1.5236ca55049f9p-27,
  0x1.4648ed3abbcc4p-29, -0x1.209335ea1f3cfp-32, 0x1.a607f375f3b97p-37};
TW_TABLE double tw_atan_single_table_f64h[] = {0x1.fffffffd20845p-1, -0x1.55554f877bd11p-2,
  0x1.9997a83f2875cp-3, -0x1.247196eb1b188p-3, 0x1.c4e0975664c0dp-4, -0x1.68b72367777a6p-4,
  0x1.13d09bd73ae43p-4, -0x1.6d69de11244a1p-5, 0x1.7068e875fdcbfp-6, -0x1.de59dcc365799p-8,
  0x1.23422db00a803p-10};

#if TW_LANES == 16
TW_TABLE float tw_exp_powers_table_f32[] = {0x1p+0f, 0x1.059b0ep+0f, 0x1.0b5586p+0f, 0x1.11301ep+0f,
  0x1.172b84p+0f, 0x1.1d4874p+0f, 0x1.2387a6p+0f, 0x1.29e9ep+0f, 0x1.306fep+0f, 0x1.371a74p+0f,
  0x1.3dea64p+0f, 0x1.44e086p+0f, 0x1.4bfdaep+0f, 0x1.5342b6p+0f, 0x1.5ab07ep+0f, 0x1.6247ecp+0f,
  0x1.6a09e6p+0f, 0x1.71f75ep+0f, 0x1.7a1148p+0f, 0x1.82589ap+0f, 0x1.8ace54p+0f, 0x1.93737cp+0f,
  0x1.9c4918p+0f, 0x1.a5503cp+0f, 0x1.ae89fap+0f, 0x1.b7f77p+0f, 0x1.c199bep+0f, 0x1.cb720ep+0f,
  0x1.d5818ep+0f, 0x1.dfc974p+0f, 0x1.ea4afap+0f, 0x1.f50766p+0f};
TW_TABLE float tw_exp_step_table_f32[] = {0x1.0000f6p+0f, 0x1.000096p-1f};
TW_TABLE float tw_log_reciprocals_table_f32[] = {0x1p+0f, 0x1.e9108ap-1f, 0x1.dae26cp-1f, 0x1.cd9256p-1f,
  0x1.c0d872p-1f, 0x1.b4f388p-1f, 0x1.a9885ep-1f, 0x1.9ec00ap-1f, 0x1.9494f8p-1f, 0x1.8ad852p-1f,
  0x1.81720ap-1f, 0x1.78a7f4p-1f, 0x1.702518p-1f, 0x1.682356p-1f, 0x1.6062bep-1f, 0x1.58f9b2p-1f,
  0x1.51d2bap-1f, 0x1.4b0196p-1f, 0x1.4476a8p-1f, 0x1.3e23f8p-1f, 0x1.3822bap-1f, 0x1.32331ep-1f,
  0x1.2c9b8p-1f, 0x1.273046p-1f, 0x1.21fda4p-1f, 0x1.1cfcc8p-1f, 0x1.18085cp-1f, 0x1.135d42p-1f,
  0x1.0eded2p-1f, 0x1.0a6122p-1f, 0x1.06270cp-1f, 0x1p-1f};
TW_TABLE float tw_log_values_table_f32[] = {0x0p+0f, 0x1.777088p-5f, 0x1.343c96p-4f, 0x1.a8b41ap-4f,
  0x1.0d9c6p-3f, 0x1.449d2ap-3f, 0x1.7ad84cp-3f, 0x1.af6864p-3f, 0x1.e23e5p-3f, 0x1.0a113ap-2f,
  0x1.22bd36p-2f, 0x1.3a5c26p-2f, 0x1.51c3aep-2f, 0x1.684806p-2f, 0x1.7e908cp-2f, 0x1.9453fap-2f,
  0x1.a9c806p-2f, 0x1.bea7f2p-2f, 0x1.d31966p-2f, 0x1.e7406p-2f, 0x1.fac398p-2f, 0x1.07367p-1f,
  0x1.10a664p-1f, 0x1.19f6b2p-1f, 0x1.230f38p-1f, 0x1.2bf868p-1f, 0x1.34f342p-1f, 0x1.3d8ecp-1f,
  0x1.45fb78p-1f, 0x1.4e8ad4p-1f, 0x1.56bb5ap-1f, 0x1.62e43p-1f};
TW_TABLE float tw_log_step_table_f32[] = {-0x1.00002ap-1f, 0x1.555ecap-2f, -0x1.f3cdc8p-3f};
TW_TABLE float tw_tanh_step_table_f32[] = {0x1.28p-2f};
TW_TABLE float tw_tanh_pieces_table_f32[] = {0x0p+0f, 0x1.2005bp-2f, 0x1.0ae8p-1f, 0x1.665ed8p-1f,
  0x1.a3beaap-1f, 0x1.ca1e42p-1f, 0x1.e10f6ep-1f, 0x1.ee693ap-1f, 0x1.f60efcp-1f, 0x1.fa6644p-1f,
  0x1.fcd9dp-1f, 0x1.fe3b28p-1f, 0x1.ff01cap-1f, 0x1.ff7156p-1f, 0x1.ffaff4p-1f, 0x1.ffd318p-1f,
  0x1.ffe6cep-1f, 0x1.fff1dep-1f, 0x1.fff812p-1f, 0x1.fffb8ep-1f, 0x1.fffd82p-1f, 0x1.fffe9ap-1f,
  0x1.ffff38p-1f, 0x1.ffff9p-1f, 0x1.ffffcp-1f, 0x1.ffffdcp-1f, 0x1.ffffecp-1f, 0x1.fffff4p-1f,
  0x1.fffffap-1f, 0x1.fffffcp-1f, 0x1.fffffep-1f, 0x1p+0f, 0x1p+0f, 0x1.d77e72p-1f, 0x1.74dc86p-1f,
  0x1.05294cp-1f, 0x1.4fc652p-2f, 0x1.985f7p-3f, 0x1.e0141cp-4f, 0x1.1496e2p-4f, 0x1.3b09f2p-5f,
  0x1.64795ep-6f, 0x1.91daf8p-7f, 0x1.c40f8p-8f, 0x1.fbefeap-9f, 0x1.1d2b34p-9f, 0x1.401544p-10f,
  0x1.6732ecp-11f, 0x1.9309f4p-12f, 0x1.c43602p-13f, 0x1.fb586cp-14f, 0x1.1ca00cp-14f, 0x1.3f58fap-15f,
  0x1.6643c2p-16f, 0x1.92238ep-17f, 0x1.c340c4p-18f, 0x1.f91d0cp-19f, 0x1.1b3f08p-19f, 0x1.3e2738p-20f,
  0x1.61e1bep-21f, 0x1.92bd32p-22f, 0x1.b9e95ap-23f, 0x1.f767eep-24f, 0x0p+0f, 0x1.5fea98p-21f,
  -0x1.093828p-2f, -0x1.84bb8ep-2f, -0x1.6d9914p-2f, -0x1.134772p-2f, -0x1.6d66fp-3f, -0x1.c31578p-4f,
  -0x1.0b12e6p-4f, -0x1.34f592p-5f, -0x1.60a5ep-6f, -0x1.8f7d16p-7f, -0x1.c26a56p-8f, -0x1.fba8ecp-9f,
  -0x1.1c81fep-9f, -0x1.3f512ep-10f, -0x1.67f6ccp-11f, -0x1.8eeae6p-12f, -0x1.c2e8cap-13f, -0x1.ef70e4p-14f,
  -0x1.27b0ccp-14f, -0x1.5d3678p-15f, -0x1.7cf95cp-16f, -0x1.243e92p-16f, -0x1.6c3f98p-17f, 0x1.469a0ep-21f,
  0x1.e7409ap-21f, -0x1.4195f4p-21f, 0x1.148f12p-18f, -0x1.f3dec8p-20f, 0x1.59a49p-19f, 0x1.c9c74p-25f,
  0x0p+0f, -0x1.555fdap-2f, -0x1.df96f4p-3f, -0x1.6f6f24p-5f, 0x1.47265cp-4f, 0x1.c70118p-4f, 0x1.7da68ep-4f,
  0x1.07c62cp-4f, 0x1.4b63ap-5f, 0x1.8bd02cp-6f, 0x1.cbc10ap-7f, 0x1.06f2f4p-7f, 0x1.2a45f4p-8f,
  0x1.507bc8p-9f, 0x1.7b26fap-10f, 0x1.aa45a8p-11f, 0x1.de002cp-12f, 0x1.0d85c8p-12f, 0x1.2dae32p-13f,
  0x1.55133ap-14f, 0x1.76049p-15f, 0x1.9b1916p-16f, 0x1.d28394p-17f, 0x1.be9f7ap-18f, 0x1.d1820cp-19f,
  0x1.e0ceeep-19f, 0x1.204872p-19f, 0x1.f5797ep-21f, 0x1.b107e4p-20f, -0x1.ee4e54p-24f, 0x1.b841dap-21f,
  0x1.01b46p-23f, 0x0p+0f, 0x1.7fe0dcp-11f, 0x1.333954p-3f, 0x1.3078f8p-3f, 0x1.03ee0cp-4f, -0x1.b4c294p-11f,
  -0x1.82ab4ep-6f, -0x1.82af3ep-6f, -0x1.1e2b2ep-6f, -0x1.672c4ap-7f, -0x1.ad220cp-8f, -0x1.f21856p-9f,
  -0x1.2d4c1ap-9f, -0x1.18af9ap-10f, -0x1.b02eeep-11f, -0x1.00d7b4p-11f, -0x1.56eefcp-13f, -0x1.219f6ep-12f,
  -0x1.8e3662p-14f, -0x1.386d3cp-13f, 0x1.498ff8p-14f, 0x1.03add8p-13f, 0x1.779b22p-15f, 0x1.aca294p-13f,
  0x1.478486p-13f, -0x1.6234ecp-13f, -0x1.e85aa2p-14f, -0x1.7fc968p-16f, -0x1.80e13ap-13f, 0x1.dd4ep-15f,
  -0x1.bf949cp-14f, -0x1.b9654ep-18f, 0x0p+0f, 0x1.07e7e6p-3f, 0x1.dc8b5ep-5f, -0x1.78e1a4p-5f,
  -0x1.e49e0ep-5f, -0x1.d6e63ep-6f, -0x1.65e7a2p-8f, 0x1.d0e7eap-9f, 0x1.43a8dap-8f, 0x1.e7d582p-9f,
  0x1.44c3dcp-9f, 0x1.8e4208p-10f, 0x1.c4d862p-11f, 0x1.21ef3cp-11f, 0x1.123986p-12f, 0x1.28e118p-13f,
  0x1.c100c6p-14f, 0x1.01a0d4p-16f, 0x1.85ced4p-16f, -0x1.598b04p-17f, 0x1.1bc35p-15f, 0x1.42a9b6p-15f,
  0x1.04c23ep-16f, 0x1.b8a25p-15f, 0x1.4c4c36p-15f, -0x1.536a16p-15f, -0x1.d5b3e8p-16f, -0x1.65fd12p-18f,
  -0x1.77043p-15f, 0x1.d54418p-17f, -0x1.b4c136p-16f, -0x1.a8ab86p-20f, 0x0p+0f};
TW_TABLE float tw_erf_step_table_f32[] = {0x1p-3f};
TW_TABLE float tw_erf_pieces_table_f32[] = {0x0p+0f, 0x1.1f5e1ap-3f, 0x1.1af54ep-2f, 0x1.9dd0d2p-2f,
  0x1.0a7ef6p-1f, 0x1.3f196ep-1f, 0x1.6c1c98p-1f, 0x1.91724ap-1f, 0x1.af767ap-1f, 0x1.c6dad2p-1f,
  0x1.d8865ep-1f, 0x1.e5768cp-1f, 0x1.eea556p-1f, 0x1.f4f694p-1f, 0x1.f92d08p-1f, 0x1.fbe61ep-1f,
  0x1.fd9ae2p-1f, 0x1.fea422p-1f, 0x1.ff4048p-1f, 0x1.ff996p-1f, 0x1.ffcaa8p-1f, 0x1.ffe514p-1f,
  0x1.fff2dp-1f, 0x1.fff9bap-1f, 0x1.fffd1ap-1f, 0x1.fffeb4p-1f, 0x1.ffff7p-1f, 0x1.ffffc4p-1f,
  0x1.ffffe8p-1f, 0x1.fffff6p-1f, 0x1.fffffcp-1f, 0x1p+0f, 0x1.20dd74p+0f, 0x1.1c62f2p+0f, 0x1.0f5d1p+0f,
  0x1.f5f0c6p-1f, 0x1.c1efcap-1f, 0x1.86e96ep-1f, 0x1.492e4cp-1f, 0x1.0cab6cp-1f, 0x1.a91206p-2f,
  0x1.45e9bp-2f, 0x1.e4654ep-3f, 0x1.5ce5aap-3f, 0x1.e72386p-4f, 0x1.499d4ap-4f, 0x1.b0552p-5f,
  0x1.12ce96p-5f, 0x1.529b5cp-6f, 0x1.9461cep-7f, 0x1.d4136p-8f, 0x1.0690ep-8f, 0x1.1d821cp-9f,
  0x1.2ce73ep-10f, 0x1.335f08p-11f, 0x1.30515ep-12f, 0x1.24064ep-13f, 0x1.0f9b26p-14f, 0x1.e9af78p-16f,
  0x1.abd9e8p-17f, 0x1.6a52bap-18f, 0x1.2963ecp-19f, 0x1.d92af4p-21f, 0x0p+0f, 0x1.b0fda4p-17f,
  -0x1.1c6044p-3f, -0x1.0f5c1ap-2f, -0x1.78719p-2f, -0x1.c1f188p-2f, -0x1.e8a54ap-2f, -0x1.edca9p-2f,
  -0x1.d63164p-2f, -0x1.a90e5cp-2f, -0x1.6ea2c8p-2f, -0x1.2ec288p-2f, -0x1.dfb816p-3f, -0x1.6d6398p-3f,
  -0x1.0bd46ap-3f, -0x1.7a5aacp-4f, -0x1.0183e8p-4f, -0x1.52cb02p-5f, -0x1.ade1bp-6f, -0x1.079b2cp-6f,
  -0x1.36d8b4p-7f, -0x1.62f9eap-8f, -0x1.880142p-9f, -0x1.a921eep-10f, -0x1.b15608p-11f, -0x1.9d8a26p-12f,
  -0x1.ad7826p-13f, -0x1.be2b1p-14f, -0x1.290dfp-14f, -0x1.8da146p-15f, -0x1.54fa2ep-18f, 0x1.35997ap-19f,
  0x0p+0f, -0x1.81eap-2f, -0x1.6ed122p-2f, -0x1.3c32c6p-2f, -0x1.e09072p-3f, -0x1.2be6c2p-3f, -0x1.c92f94p-5f,
  0x1.b28e4ep-6f, 0x1.7b4c34p-4f, 0x1.1ab206p-3f, 0x1.4c157cp-3f, 0x1.56a418p-3f, 0x1.4325b6p-3f,
  0x1.1c0398p-3f, 0x1.d65868p-4f, 0x1.716a26p-4f, 0x1.1477d4p-4f, 0x1.8b908ep-5f, 0x1.0f2486p-5f,
  0x1.64c9b8p-6f, 0x1.c34288p-7f, 0x1.129866p-7f, 0x1.41d9b2p-8f, 0x1.6b937p-9f, 0x1.8c136ap-10f,
  0x1.a05296p-11f, 0x1.a668e8p-12f, 0x1.9ddcc4p-13f, 0x1.87ae46p-14f, 0x1.662b02p-15f, 0x1.3c8c58p-16f,
  0x1.0e713ep-17f, 0x0p+0f, 0x1.03a834p-6f, 0x1.13456cp-4f, 0x1.01d996p-3f, 0x1.4fce2cp-3f, 0x1.793632p-3f,
  0x1.6b7cdp-3f, 0x1.3cac8ap-3f, 0x1.ddc738p-4f, 0x1.100ff2p-4f, 0x1.97f708p-6f, -0x1.c9d17cp-9f,
  -0x1.048fbp-5f, -0x1.4fd9c2p-5f, -0x1.880cbap-5f, -0x1.6fee1ap-5f, -0x1.89d9b8p-5f, -0x1.e87e52p-6f,
  -0x1.823bf4p-6f, -0x1.f21164p-7f, -0x1.390b3p-6f, -0x1.dee7bcp-7f, -0x1.48216ap-7f, -0x1.5a84fp-10f,
  -0x1.cae48ep-9f, -0x1.7e6462p-8f, -0x1.0f9642p-14f, 0x1.0f3e04p-9f, 0x1.6b8f18p-8f, 0x1.7a0e7ap-8f,
  -0x1.4d5446p-11f, -0x1.30e66ap-10f, 0x0p+0f};
#endif
